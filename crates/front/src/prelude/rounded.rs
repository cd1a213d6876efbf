//! The libdevice functions whose names spell a PTX instruction and its rounding, such as `add_rz` and `float2int_ru`.

/// The source of the function of this name, if there is one.
pub fn source(name: &str) -> Option<String> {
    let (stem, rounding) = name.rsplit_once('_')?;
    let rounding = match rounding {
        "rn" | "rz" => rounding,
        "rd" => "rm",
        "ru" => "rp",
        _ => return None,
    };
    let operands = match stem {
        "rcp" | "sqrt" => "x",
        "add" | "sub" | "mul" | "div" => "x, y",
        "fma" => "x, y, z",
        _ => return Some(format!("def {name}(x):\n    return {}", conversion(stem, rounding)?)),
    };
    Some(format!("def {name}({operands}):\n    return _rounded('{stem}.{rounding}', {operands})"))
}

fn conversion(stem: &str, rounding: &str) -> Option<String> {
    let (from, to) = stem.split_once('2')?;
    let [(from, source), (to, result)] = [types(from)?, types(to)?];
    let whole = match (from.starts_with('f'), to.starts_with('f')) {
        (true, false) => "i",
        (false, true) => "",
        _ if (from, to) == ("f64", "f32") => "",
        _ => return None,
    };
    // Triton's conversions to unsigned integers give signed tiles.
    let result = result.trim_start_matches('u');
    Some(format!("_converted('cvt.{rounding}{whole}.{to}.{from}', x, tl.{source}, tl.{result})"))
}

/// A C type's name in PTX and in the language.
fn types(c: &str) -> Option<(&'static str, &'static str)> {
    Some(match c {
        "float" => ("f32", "float32"),
        "double" => ("f64", "float64"),
        "int" => ("s32", "int32"),
        "uint" => ("u32", "uint32"),
        "ll" => ("s64", "int64"),
        "ull" => ("u64", "uint64"),
        _ => return None,
    })
}
