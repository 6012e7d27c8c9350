//! Prints the machine code of the CUDA or HIP source on standard input:
//! `lowbit emit cast --target sm_89 | cargo run -p lowbit-tests --example disassemble sm_89`.

use lowbit_tests::MachineCode;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let target = std::env::args().nth(1).ok_or("name a target")?.parse()?;
    let code = MachineCode::compile(&std::io::read_to_string(std::io::stdin())?, target);
    println!("{}", code.instructions.join("\n"));
    println!(
        "// {} instructions, {} registers, {} spilled",
        code.instructions.len(),
        code.registers,
        code.spilled
    );
    Ok(())
}
