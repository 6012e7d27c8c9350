//! Cutting PTX text into variables, kernels and statements.

use std::collections::HashMap;

/// A module without its comments and debugging information. Lines keep their numbers.
pub struct Cleaned {
    pub version: f32,
    pub target: String,
    pub text: String,
}

pub fn clean(source: &str) -> Result<Cleaned, String> {
    let (mut version, mut target, mut text) = (None, None, String::new());
    for line in source.lines() {
        let line = line.split("//").next().unwrap_or_default();
        let mut words = line.split([' ', '\t', ',']).filter(|word| !word.is_empty());
        match words.next() {
            Some(".version") => version = words.next().and_then(|it| it.parse().ok()),
            Some(".target") => target = words.next().map(str::to_owned),
            Some(".address_size" | ".file" | ".loc" | ".pragma") => {}
            _ => text += line,
        }
        text.push('\n');
    }
    let (version, target) = version.zip(target).ok_or("it is not PTX: no .version and .target")?;
    Ok(Cleaned { version, target, text })
}

/// A declaration such as `.shared .align 16 .b8 tile[1024]`.
pub struct Variable<'a> {
    /// `.shared`, `.local`, `.param`, `.const` or `.global`.
    pub space: &'a str,
    pub name: &'a str,
    pub alignment: usize,
    /// `None` for dynamic shared memory.
    pub size: Option<usize>,
    pub initial: Vec<u8>,
}

/// One instruction, as text.
pub struct Statement<'a> {
    pub text: &'a str,
    pub line: usize,
    pub scope: usize,
}

/// The names that a pair of braces declares.
#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    /// The statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
    /// The bits of each register, or of each numbered family of them.
    pub registers: HashMap<&'a str, usize>,
}

/// A kernel, as text.
#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub max_threads: Option<usize>,
    /// Its parameters in order, and then what its body declares.
    pub variables: Vec<Variable<'a>>,
    pub statements: Vec<Statement<'a>>,
    pub scopes: Vec<Scope<'a>>,
}

/// An integer, or the bits of a float that is written as `0f3F800000`.
pub fn number(text: &str) -> Option<u64> {
    let text = text.trim().trim_end_matches('U');
    match (text.strip_prefix('-'), text.get(..2)) {
        (Some(magnitude), _) => number(magnitude).map(u64::wrapping_neg),
        (_, Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D")) => {
            u64::from_str_radix(&text[2..], 16).ok()
        }
        _ => text.parse().ok(),
    }
}

/// The bits of a type such as `.b32` or `.f16x2`.
fn type_bits(word: &str) -> Option<usize> {
    match word.strip_prefix('.')? {
        "pred" => Some(1),
        "f16x2" | "bf16x2" => Some(32),
        name => name.trim_start_matches(['b', 'u', 's', 'f']).parse().ok(),
    }
}

fn variable(text: &str) -> Option<Variable<'_>> {
    let (head, values) = text.split_once('=').unwrap_or((text, ""));
    let words: Vec<_> = head.split_whitespace().collect();
    let spaces = [".shared", ".local", ".param", ".const", ".global"];
    let space = words.iter().find(|word| spaces.contains(word))?;
    let element = words.iter().find_map(|word| type_bits(word))? / 8;
    // After `.ptr`, an alignment is that of what the pointer points to.
    let mut own = words.iter().take_while(|&&word| word != ".ptr");
    let alignment = match own.position(|&word| word == ".align") {
        Some(place) => words.get(place + 1)?.parse().ok()?,
        None => element,
    };
    let (name, count) = words.last()?.split_once('[').unwrap_or((words.last()?, "1]"));
    let size = count.trim_end_matches(']').parse().ok().map(|count: usize| count * element);
    let mut initial = Vec::new();
    for value in values.split(['{', '}', ',']).filter(|value| !value.trim().is_empty()) {
        initial.extend(number(value)?.to_le_bytes().get(..element)?);
    }
    Some(Variable { space, name, alignment: alignment.max(1), size, initial })
}

fn unknown(text: &str) -> String {
    format!("the simulator does not know the declaration `{}`", text.trim())
}

/// The text that has yet to be read, and the line that it starts on.
struct Cursor<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.line += taken.bytes().filter(|&byte| byte == b'\n').count();
        self.rest = rest;
        taken
    }

    /// The next character that is not a space.
    fn peek(&mut self) -> Option<char> {
        self.take(self.rest.len() - self.rest.trim_start().len());
        self.rest.chars().next()
    }

    /// The text before the first of `ends`, and that character. Both are consumed.
    fn until(&mut self, ends: &[char]) -> Result<(&'a str, &'a str), String> {
        let len = self.rest.find(ends).ok_or(format!("line {} is not finished", self.line))?;
        Ok((self.take(len), self.take(1)))
    }

    fn label(&mut self) -> Option<&'a str> {
        let len = self.rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != '$')?;
        self.rest[len..].starts_with(':').then(|| self.take(len + 1).trim_end_matches(':'))
    }

    /// Moves past the brace that closes the one just read.
    fn skip_braces(&mut self) -> Result<(), String> {
        let mut depth = 1;
        while depth > 0 {
            depth += if self.until(&['{', '}'])?.1 == "{" { 1 } else { -1 };
        }
        Ok(())
    }
}

/// The variables and the kernels of a cleaned module.
pub fn items(text: &str) -> Result<(Vec<Variable<'_>>, Vec<Entry<'_>>), String> {
    let (mut cursor, mut variables, mut entries) = (Cursor { rest: text, line: 1 }, vec![], vec![]);
    while cursor.peek().is_some() {
        let start = cursor.rest;
        match cursor.until(&[';', '{', '='])? {
            (head, "{") if head.contains(".entry") => entries.push(entry(head, &mut cursor)?),
            // A section of debugging information, or a function. A call to one is refused later.
            (_, "{") => cursor.skip_braces()?,
            (head, ";") if head.contains(".func") => {}
            (head, end) => {
                let values = if end == "=" { 1 + cursor.until(&[';'])?.0.len() } else { 0 };
                variables
                    .push(variable(&start[..head.len() + values]).ok_or_else(|| unknown(head))?);
            }
        }
    }
    Ok((variables, entries))
}

fn entry<'a>(head: &'a str, cursor: &mut Cursor<'a>) -> Result<Entry<'a>, String> {
    let parts: Vec<_> = head.split(['(', ')']).collect();
    let [name, parameters, directives] = parts[..] else { return Err(unknown(head)) };
    let name = name.split_whitespace().last().unwrap_or_default();
    let mut entry = Entry { name, scopes: vec![Scope::default()], ..Entry::default() };
    for parameter in parameters.split(',').filter(|text| !text.trim().is_empty()) {
        entry.variables.push(variable(parameter).ok_or_else(|| unknown(parameter))?);
    }
    for directive in directives.split('.').skip(1) {
        let mut words = directive.split([' ', ',', '\n', '\t']);
        match words.next() {
            Some("maxntid") => {
                entry.max_threads = Some(words.filter_map(number).product::<u64>() as usize)
            }
            Some("minnctapersm" | "maxnreg") => {}
            _ => return Err(unknown(directive)),
        }
    }

    let mut open = Some(0);
    while let Some(scope) = open {
        let (first, line) = (cursor.peek(), cursor.line);
        if first == Some('{') {
            cursor.take(1);
            open = Some(entry.scopes.len());
            entry.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
        } else if first == Some('}') {
            cursor.take(1);
            open = entry.scopes[scope].parent;
        } else if let Some(label) = cursor.label() {
            entry.scopes[scope].labels.insert(label, entry.statements.len());
        } else {
            let text = cursor.until(&[';'])?.0.trim();
            if let Some(rest) = text.strip_prefix(".reg") {
                let mut words = rest.split([' ', '\t', ',']).filter(|word| !word.is_empty());
                let bits = words.next().and_then(type_bits).ok_or_else(|| unknown(text))?;
                let names = words.map(|word| (word.split('<').next().unwrap_or(word), bits));
                entry.scopes[scope].registers.extend(names);
            } else if first == Some('.') {
                entry.variables.push(variable(text).ok_or_else(|| unknown(text))?);
            } else if !text.is_empty() {
                entry.statements.push(Statement { text, line, scope });
            }
        }
    }
    Ok(entry)
}

/// Splits at the commas that lie outside braces and brackets.
pub fn operands(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let outer_comma = |c: char| {
        depth += i32::from(matches!(c, '{' | '[')) - i32::from(matches!(c, '}' | ']'));
        c == ',' && depth == 0
    };
    text.split(outer_comma).map(str::trim).filter(|operand| !operand.is_empty()).collect()
}
