//! The command line, run as a user would.

use serde_json::{Value, json};
use std::path::Path;
use std::process::{Command, Output};

fn lowbit(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
    command
        .current_dir(folder)
        .env_remove("LOWBIT_DEVICE")
        .args(arguments.split(' '))
        .output()
        .unwrap()
}

#[track_caller]
fn succeeds(folder: &Path, arguments: &str) -> String {
    let output = lowbit(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn report(folder: &Path, arguments: &str) -> Value {
    serde_json::from_str(&succeeds(folder, &format!("{arguments} --json"))).unwrap()
}

#[track_caller]
fn fails(folder: &Path, arguments: &str, cause: &str) {
    let output = lowbit(folder, arguments);
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(matches!(output.status.code(), Some(1 | 2)), "{message}");
    assert!(message.contains(cause) && message.lines().count() == 1, "{message}");
}

/// A file of (name, type, shape, bytes), laid out by hand.
fn file(tensors: &[(&str, &str, &[usize], Vec<u8>)]) -> Vec<u8> {
    let (mut header, mut data) = (json!({"__metadata__": {"format": "pt"}}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

/// The header of a file, and the bytes of one tensor.
fn read(path: &Path, name: &str) -> (Value, Vec<u8>) {
    let bytes = std::fs::read(path).unwrap();
    let (header, data) =
        bytes[8..].split_at(u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize);
    let header: Value = serde_json::from_slice(header).unwrap();
    let offset = |end: usize| header[name]["data_offsets"][end].as_u64().unwrap() as usize;
    (header.clone(), data[offset(0)..offset(1)].to_vec())
}

fn singles(values: impl IntoIterator<Item = f32>) -> Vec<u8> {
    values.into_iter().flat_map(f32::to_le_bytes).collect()
}

/// A folder that holds `in.safetensors`.
fn folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let tensors = [
        ("ids", "I8", &[3][..], vec![1, 2, 3]),
        ("odd\n\u{1b}[1m", "F32", &[2, 2], singles([1.0, -500.0, f32::NAN, 6.0])),
        (
            "double",
            "F64",
            &[2],
            [1.0625 + 2f64.powi(-40), 1e300].into_iter().flat_map(f64::to_le_bytes).collect(),
        ),
        ("embed.weight", "F32", &[50, 100], singles((0..5000).map(|i| i as f32))),
        ("layer.weight", "F32", &[24, 100], singles((0..2400).map(|i| (i as f32).sin()))),
        ("empty", "BF16", &[0, 4], vec![]),
    ];
    std::fs::write(folder.path().join("in.safetensors"), file(&tensors)).unwrap();
    folder
}

#[test]
fn compare_measures_the_largest_layer_in_every_scheme() {
    let folder = folder();
    let report = report(folder.path(), "compare in.safetensors --device host");
    assert_eq!(
        (&report["layer"], &report["n"], &report["k"]),
        (&json!("layer.weight"), &json!(24), &json!(100))
    );
    let rows = report["rows"].as_array().unwrap();
    let column = |scheme: &str, name: &str| {
        rows.iter().find(|row| row["scheme"] == scheme).unwrap()[name].as_f64().unwrap()
    };
    assert_eq!(
        (rows.len(), column("f32", "weight_error"), column("fp8-row", "bytes")),
        (9, 0.0, 2496.0)
    );
    assert!(
        (0.01..0.04).contains(&column("fp8-row", "output_error"))
            && (0.05..0.3).contains(&column("mxfp4", "output_error"))
    );
    assert!(
        succeeds(folder.path(), "compare in.safetensors --device wgpu --rows 1")
            .contains("streamed")
    );
}

#[test]
fn compare_needs_no_file_and_no_driver() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
    let output = command
        .args(["compare", "--rows", "1"])
        .env("VK_ICD_FILENAMES", "none")
        .env_remove("LOWBIT_DEVICE")
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && text.contains("built-in [2048, 2048]") && text.contains("nvfp4"),
        "{text}"
    );
}

#[test]
fn cast_converts_floats_and_keeps_the_rest() {
    let folder = folder();
    let (path, out) = (folder.path(), folder.path().join("out"));
    for device in ["host", "wgpu"] {
        let report =
            report(path, &format!("cast in.safetensors out --to e4m3 --force --device {device}"));
        assert_eq!(
            (&report["converted"], &report["copied"], &report["lost_nans"]),
            (&json!(5), &json!(1), &json!(0))
        );
        assert_eq!(read(&out, "odd\n\u{1b}[1m").1, [0x38, 0xFE, 0x7F, 0x4C]);
        assert_eq!(read(&out, "double").1, [0x39, 0x7E]);
        let (header, ids) = read(&out, "ids");
        assert_eq!(
            (ids, &header["__metadata__"], &header["empty"]["dtype"]),
            (vec![1, 2, 3], &json!({"format": "pt"}), &json!("F8_E4M3"))
        );
    }
    succeeds(path, "cast in.safetensors out --to e4m3 --no-saturate --force");
    assert_eq!(read(&out, "odd\n\u{1b}[1m").1, [0x38, 0x7F, 0x7F, 0x4C]);
    assert!(succeeds(path, "cast in.safetensors out --to e2m1 --force").contains("1 NaNs became"));
    succeeds(path, "cast out back --to f32");
    assert_eq!(read(&path.join("back"), "odd\n\u{1b}[1m").1, singles([1.0, -6.0, 6.0, 6.0]));
}

#[test]
fn cast_never_leaves_part_of_an_output_or_touches_its_input() {
    let folder = folder();
    let (path, before) =
        (folder.path(), std::fs::read(folder.path().join("in.safetensors")).unwrap());
    fails(path, "cast in.safetensors ./in.safetensors --to f16 --force", "is the input");
    fails(path, "cast in.safetensors out --to e2m3", "tensor \"double\"");
    fails(path, "cast in.safetensors out.gguf --to f16", "only safetensors");
    assert_eq!(std::fs::read_dir(path).unwrap().count(), 1);
    succeeds(path, "cast in.safetensors out --to f16");
    fails(path, "cast in.safetensors out --to f16", "--force");
    assert_eq!(std::fs::read(path.join("in.safetensors")).unwrap(), before);
}

#[test]
fn a_refusal_names_commands_that_work_as_they_are_printed() {
    let folder = tempfile::tempdir().unwrap();
    let (path, model) = (folder.path(), folder.path().join("it's$a;model"));
    let matrix = |name| (name, "F32", &[4, 128][..], singles((0..512).map(|i| i as f32)));
    let names =
        ["layers.0.mlp.down_proj.weight", "layers.0.self_attn.o_proj.weight", "lm_head.weight"];
    std::fs::create_dir(&model).unwrap();
    std::fs::write(model.join("model.safetensors"), file(&names.map(matrix))).unwrap();
    std::fs::write(model.join("config.json"), r#"{"model_type": "llama"}"#).unwrap();

    let asked = "quantize it's$a;model out --scheme fp8-group --scheme *o_proj*=mxfp4 --force";
    let message = String::from_utf8(lowbit(path, &format!("{asked} --for vllm")).stderr).unwrap();
    assert!(message.contains("vllm has no kernel") && !path.join("out").exists(), "{message}");
    let commands: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    assert_eq!(commands.len(), 3, "{message}");
    for command in commands {
        let script = format!("lowbit() {{ \"$0\" \"$@\"; }}; {command}");
        let mut shell = Command::new("sh");
        let ran =
            shell.current_dir(path).args(["-c", &script, env!("CARGO_BIN_EXE_lowbit")]).output();
        assert!(String::from_utf8(ran.unwrap().stdout).unwrap().contains("Runs in: "), "{command}");
    }

    let done = report(path, &format!("{asked} --for transformers"));
    assert_eq!(done["runs_in"], json!(["transformers", "lowbit"]));
    assert_eq!(
        done["unquantized"],
        json!([{"name": names[2], "bytes": 2048, "reason": "an output head"}])
    );
    let text = succeeds(path, asked);
    assert!(text.contains("Only lowbit reads") && text.contains("--for transformers"), "{text}");
    fails(path, "quantize it's$a;model out --scheme o_proj=mxfp4", "exactly one --scheme");
}

#[test]
fn a_file_is_quantized_inspected_multiplied_and_restored() {
    let folder = folder();
    let path = folder.path();
    let quantized = report(path, "quantize in.safetensors q --scheme mxfp4 --include embed");
    let error = |layer: usize| quantized["layers"][layer]["error"].as_f64().unwrap();
    assert!(0.2 > error(0) && error(0) > error(1) && error(1) > 0.01, "{quantized}");
    assert!(quantized["objection"].as_str().unwrap().contains("architecture"));
    let listed = succeeds(path, "inspect q");
    let line = listed.lines().find(|line| line.starts_with("layer.weight")).unwrap();
    assert!(line.contains("mxfp4") && line.ends_with("4.32") && !listed.contains('\u{1b}'));

    succeeds(path, "dequantize q back");
    let floats = |file: &str, name: &str| -> Vec<f32> {
        let bytes = read(&path.join(file), name).1;
        bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    };
    std::fs::write(path.join("x"), file(&[("x", "F32", &[1, 100], singles([1.0; 100]))])).unwrap();
    let sums: Vec<f32> =
        floats("back", "layer.weight").chunks(100).map(|row| row.iter().sum()).collect();
    for options in ["--device host", "--device wgpu --activations mxfp8"] {
        succeeds(path, &format!("matmul q x y --weight layer.weight --force {options}"));
        assert_eq!(floats("y", "y"), sums);
    }
    assert_eq!(report(path, "compare q --rows 1")["layer"], "layer.weight");
    fails(path, "matmul q x x --weight layer.weight --force", "is the input");
    fails(path, "matmul q x z --weight ids", "is not quantized");
    fails(path, "matmul q q z --weight layer.weight", "tensor \"x\"");
    fails(path, "quantize in.safetensors z --scheme mxfp4 --exclude layr", "matches no matrix");
    fails(path, "cast q z --to f16", "dequantize it first");
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_or_is_killed_leaves_the_old_output() {
    let folder = folder();
    std::fs::write(folder.path().join("out"), "old").unwrap();
    // Past the size limit a write fails as on a full disk, or else its signal kills the process.
    for (trap, code, files) in [("trap '' XFSZ;", Some(1), 2), ("", None, 3)] {
        let script = format!(
            "{trap} ulimit -c 0; ulimit -f 8; exec \"$0\" quantize in.safetensors out --scheme fp8-row --force --device host"
        );
        let mut shell = Command::new("sh");
        shell.current_dir(folder.path()).args(["-c", &script, env!("CARGO_BIN_EXE_lowbit")]);
        assert_eq!(shell.output().unwrap().status.code(), code);
        assert_eq!(std::fs::read(folder.path().join("out")).unwrap(), b"old");
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), files);
    }
}

#[test]
fn a_signal_leaves_nothing_behind() {
    use std::os::unix::process::ExitStatusExt;
    let folder = tempfile::tempdir().unwrap();
    // The file is sparse, and takes far longer to convert than a signal takes to arrive.
    let header =
        r#"{"a.weight":{"dtype":"F32","shape":[262144,4096],"data_offsets":[0,4294967296]}}"#;
    let input = folder.path().join("in");
    std::fs::write(&input, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())
        .unwrap();
    std::fs::File::options()
        .write(true)
        .open(input)
        .unwrap()
        .set_len(8 + header.len() as u64 + (1 << 32))
        .unwrap();
    let entries = || std::fs::read_dir(folder.path()).unwrap().count();
    for (name, number) in [("-INT", 2), ("-TERM", 15)] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
        command
            .current_dir(folder.path())
            .args("quantize in out --scheme mxfp4 --device host".split(' '));
        let mut child = command.spawn().unwrap();
        while entries() == 1 && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Command::new("sh").args(["-c", &format!("kill {name} {}", child.id())]).status().unwrap();
        assert_eq!((child.wait().unwrap().signal(), entries()), (Some(number), 1));
    }
}

#[test]
fn a_very_long_name_or_a_closed_stderr_is_no_panic() {
    let (folder, name) = (tempfile::tempdir().unwrap(), "a".repeat(65_536) + ".weight");
    std::fs::write(folder.path().join("in"), file(&[(&name, "F32", &[1, 1], singles([1.0]))]))
        .unwrap();
    assert!(succeeds(folder.path(), "quantize in out --scheme fp8-row").contains(&name));

    for (arguments, code) in [(["inspect", "missing"], 1), (["inspect", "--wrong"], 2)] {
        let (reader, nobody_reads) = std::io::pipe().unwrap();
        drop(reader);
        let status = Command::new(env!("CARGO_BIN_EXE_lowbit"))
            .args(arguments)
            .stderr(nobody_reads)
            .status();
        assert_eq!(status.unwrap().code(), Some(code));
    }
}

#[test]
fn a_damaged_file_is_named_with_its_fault() {
    let folder = folder();
    let whole = std::fs::read(folder.path().join("in.safetensors")).unwrap();
    let cases: [(&[u8], &str); 6] = [
        (&whole[..whole.len() - 1], "truncated"),
        (&whole[..40], "inside its header"),
        (b"", "inside its header"),
        (b"this is some text", "length of a header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (&file(&[("w", "F32", &[4, 4], vec![0; 8])]), "tensor \"w\" has shape [4, 4]"),
    ];
    for (bytes, cause) in cases {
        std::fs::write(folder.path().join("bad"), bytes).unwrap();
        fails(folder.path(), "compare bad", cause);
        fails(folder.path(), "cast bad out --to e4m3", "\"bad\"");
    }
    fails(folder.path(), "compare absent", "cannot read \"absent\"");
    fails(folder.path(), "compare in.safetensors --weight ids", "not a float matrix");
    fails(
        folder.path(),
        "compare in.safetensors --weight odd\n\u{1b}[1m",
        "\"odd\\n\\u{1b}[1m\" has NaN at [1, 0]",
    );
}

#[test]
fn devices_lists_the_host_and_a_missing_device_is_an_error() {
    let here = Path::new(".");
    let names = report(here, "devices")["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|device| device["name"].clone())
        .collect::<Vec<_>>();
    assert!(names.contains(&json!("host")) && names.contains(&json!("wgpu:0")), "{names:?}");
    fails(here, "compare --device cuda:99", "device \"cuda:99\" is not available");
    fails(here, "conform --as sm_89 --device host", "host cannot run CubeCL kernels");
    let output = Command::new(env!("CARGO_BIN_EXE_lowbit"))
        .arg("devices")
        .env("LOWBIT_DEVICE", "hip:99")
        .output()
        .unwrap();
    assert!(!output.status.success() && String::from_utf8_lossy(&output.stderr).contains("hip:99"));
}

#[test]
fn conform_reports_its_cases() {
    let report = report(Path::new("."), "conform --as gfx942 --only fault/FNUZ");
    assert_eq!((&report["device"]["target"], &report["failed"]), (&json!("gfx942"), &json!(0)));
    assert!(report["passed"].as_u64().unwrap() == 2);
    fails(Path::new("."), "conform --only fault/ --only nothing-like-this", "no case");

    let names = |shard: &str| {
        let arguments =
            format!("conform --device host --only fault/FNUZ --only fault/zero --shard {shard}");
        let cases = self::report(Path::new("."), &arguments)["cases"].as_array().unwrap().clone();
        cases.iter().map(|case| case["name"].to_string()).collect::<Vec<_>>()
    };
    let (all, shares) = (names("1/1"), [names("1/2"), names("2/2")]);
    assert_eq!(shares, [vec![all[0].clone(), all[2].clone()], vec![all[1].clone()]]);
    fails(Path::new("."), "conform --shard 3/2", "expected I/N");
}

#[test]
fn conform_compares_digests_with_another_machines_report() {
    let folder = tempfile::tempdir().unwrap();
    let (here, against) = (folder.path(), "conform --device host --only fault/ --against other");
    let save = |report: &Value| std::fs::write(here.join("other"), report.to_string()).unwrap();
    let mut other = report(here, "conform --device wgpu --only fault/");
    assert!(other["device"]["driver"].is_string());
    save(&other);
    let agreement = json!({"identical": 22, "bounded": 1, "different": [], "unshared": 0});
    assert_eq!(report(here, against)["against"], agreement);

    other["cases"][3]["digest"] = json!("0000000000000000");
    save(&other);
    let name = other["cases"][3]["name"].as_str().unwrap().to_owned();
    fails(here, against, &name);
    assert!(String::from_utf8(lowbit(here, against).stdout).unwrap().contains(&name));
    fails(here, "conform --only limit/ --against other", "none of these cases");
    for (format, cause) in [(0, "no digests"), (2, "later lowbit")] {
        other["format"] = json!(format);
        save(&other);
        fails(here, against, cause);
    }
    save(&json!({"rows": []}));
    fails(here, against, "is not a report");
}

#[test]
fn a_second_process_lowers_nothing_and_tells_similar_kernels_apart() {
    // CubeCL keeps its cache under the `target` of the project that it runs in.
    let project = tempfile::tempdir().unwrap();
    std::fs::write(project.path().join("Cargo.toml"), "").unwrap();
    let lowered = |case: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lowbit"));
        command
            .current_dir(&project)
            .env("LOWBIT_LOG", "lowbit=debug")
            .env_remove("LOWBIT_NO_CACHE");
        let output =
            command.args(["conform", "--device", "wgpu", "--only", case]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
        String::from_utf8_lossy(&output.stderr).matches("lowered ").count()
    };
    // The second pair's kernels differ from the first's only in having a seed.
    let cases = ["fault/overflow", "fault/overflow", "fault/stochastic", "fault/stochastic"];
    assert_eq!(cases.map(lowered), [1, 0, 2, 0]);
}

/// Users keep these, and PowerShell's `>` saves them as UTF-16.
#[test]
fn version_one_of_the_report_opens() {
    let text = r#"{"format": 1, "passed": 1, "failed": 0,
        "device": {"name": "cuda:0", "model": "A", "driver": "CUDA 13.0", "kind": "gpu",
            "target": "sm_89", "max_buffer_bytes": 1, "conversions": {"f16": "cvt"}, "products": []},
        "cases": [{"name": "fault/zero block", "failure": null, "digest": "f275a5a4a6f6b870",
            "paths": [], "seconds": 0.5}]}"#;
    let wide = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let folder = tempfile::tempdir().unwrap();
    for bytes in [Vec::from(text), wide] {
        std::fs::write(folder.path().join("other"), bytes).unwrap();
        let shown = succeeds(folder.path(), "conform --device host --only zero --against other");
        assert!(shown.contains("against cuda:0 (A)") && shown.contains("1 identical"), "{shown}");
    }
}

#[test]
fn emit_prints_each_vendors_source() {
    let cases = [
        ("matmul --target sm_89", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        ("matmul --target sm_80", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        ("matmul --target gfx942", "__builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8"),
        ("matmul --target gfx1201 --element e5m2", "__builtin_amdgcn_wmma_f32_16x16x16_bf8_bf8"),
        ("matmul --target wgsl --scheme nvfp4 --shape 1x64x4096", "fn streamed_product"),
        ("cast --target sm_90a", "cvt.rn.satfinite.e4m3x2.f32"),
        ("quantize --target sm_120a --scheme nvfp4", "cvt.rn.satfinite.e2m1x2.f32"),
        ("dequantize --target gfx950 --scheme mxfp4", "__builtin_amdgcn_cvt_scalef32_pk_f32_fp4"),
    ];
    for (arguments, text) in cases {
        assert!(
            succeeds(Path::new("."), &format!("emit {arguments}")).contains(text),
            "{arguments}"
        );
    }
    fails(Path::new("."), "emit matmul --target sm_5", "expected one of wgsl");
    fails(Path::new("."), "emit matmul --target wgsl --shape 4x0x4", "three positive sizes");
    fails(
        Path::new("."),
        "emit quantize --target wgsl --element bf16",
        "cannot be a scheme's element",
    );
}
