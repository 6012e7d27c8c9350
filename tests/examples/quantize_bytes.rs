//! Quantizes the f32 values on standard input as one row, and writes the packed codes and then the
//! scales: `quantize_bytes SCHEME ELEMENT RULE`. `scripts/check_torchao.py` runs it.

use lowbit::{DType, Device, Scheme};
use std::io::{Read, Write};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [scheme, element, rule] = &arguments[..] else {
        return Err("expected SCHEME ELEMENT RULE".into());
    };
    let scheme =
        scheme.parse::<Scheme>()?.with_element(element.parse()?)?.with_rule(rule.parse()?)?;
    let mut bytes = Vec::new();
    std::io::stdin().read_to_end(&mut bytes)?;
    let quantized = Device::auto()?
        .tensor_from_bytes(&bytes, DType::F32, [bytes.len() / 4])?
        .quantize(scheme)?;
    Ok(std::io::stdout()
        .write_all(&[quantized.codes().to_bytes()?, quantized.scales().to_bytes()?].concat())?)
}
