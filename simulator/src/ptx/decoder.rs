//! Giving each name in a kernel its place, and handing statements to `instructions`.

use super::syntax::{self, Entry, Scope, Statement, Variable};
use super::{Action, Instruction, Kernel, Meeting, Preset, Step};
use crate::machine::{Block, CONSTANT_WINDOW, Lane, Mask, Register, SHARED_START};
use crate::{Chip, fault, instructions};
use std::array::from_fn;
use std::collections::HashMap;

/// An instruction's action, or `None` if the simulator does not know this form of it.
pub type Decoded = Option<Action>;

/// An operand such as `[%rd1+16]`.
#[derive(Clone, Copy)]
pub struct Address {
    pub base: Register,
    pub offset: u64,
}

/// The registers and the addresses that a kernel's names stand for.
#[derive(Default)]
struct Names<'a> {
    addresses: HashMap<&'a str, u64>,
    registers: HashMap<(usize, &'a str), Register>,
    presets: HashMap<Preset, Register>,
    count: usize,
}

impl Names<'_> {
    fn allocate(count: &mut usize, wide: bool) -> Register {
        let register = Register { index: *count as u32, wide };
        *count += 1 + usize::from(wide);
        register
    }

    fn preset(&mut self, preset: Preset) -> Register {
        *self.presets.entry(preset).or_insert_with(|| Self::allocate(&mut self.count, true))
    }
}

/// One statement, while it is taken apart. Each modifier must be taken, or the statement is refused.
pub struct Decoder<'a, 'b> {
    pub chip: Chip,
    pub opcode: &'a str,
    modifiers: Vec<&'a str>,
    operands: Vec<&'a str>,
    scope: usize,
    scopes: &'b [Scope<'a>],
    names: &'b mut Names<'a>,
    /// The registers that it has named so far.
    pub touched: Vec<Register>,
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|&it| it == axis)) {
        ("%tid", Some(axis)) => Preset::Thread(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%ctaid", Some(axis)) => Preset::Block(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%laneid", None) => Preset::Lane,
        ("WARP_SZ", None) => Preset::Constant(32),
        _ => return None,
    })
}

impl<'a> Decoder<'a, '_> {
    /// Takes a modifier, if the statement has it.
    pub fn has(&mut self, modifier: &str) -> bool {
        self.find(|it| (it == modifier).then_some(())).is_some()
    }

    /// Takes all of these modifiers, which the statement must have.
    pub fn needs(&mut self, modifiers: &[&str]) -> Option<()> {
        modifiers.iter().all(|modifier| self.has(modifier)).then_some(())
    }

    /// Takes the first modifier that is one of these.
    pub fn one_of(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.find(|it| choices.contains(&it).then_some(it))
    }

    /// Takes modifiers that change nothing here, such as hints for caches.
    pub fn ignore(&mut self, modifiers: &[&str]) {
        self.modifiers.retain(|it| !modifiers.contains(it));
    }

    /// Takes the first modifier that `read` accepts.
    pub fn find<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let mut places = self.modifiers.iter().enumerate();
        let (place, value) = places.find_map(|(place, &it)| Some((place, read(it)?)))?;
        self.modifiers.remove(place);
        Some(value)
    }

    /// Takes the last modifier, which is where types are.
    pub fn last(&mut self) -> Option<&'a str> {
        self.modifiers.pop()
    }

    pub fn operand_count(&self) -> usize {
        self.operands.len()
    }

    pub fn text(&self, operand: usize) -> Option<&'a str> {
        self.operands.get(operand).copied()
    }

    pub fn immediate(&self, operand: usize) -> Option<u64> {
        syntax::number(self.text(operand)?)
    }

    fn enclosing(&self) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(self.scope), |&scope| self.scopes[scope].parent)
    }

    pub fn label(&self, operand: usize) -> Option<usize> {
        let name = self.text(operand)?;
        self.enclosing().find_map(|scope| self.scopes[scope].labels.get(name).copied())
    }

    /// The register with this name. Numbers and the addresses of variables get one too.
    pub fn named(&mut self, name: &'a str) -> Option<Register> {
        let name = name.trim();
        let family = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let declared = self.enclosing().find_map(|scope| {
            let registers = &self.scopes[scope].registers;
            Some((scope, *registers.get(name).or(registers.get(family))?))
        });
        // What is written to `_` goes to a register that nothing reads.
        if let Some((scope, bits @ ..=64)) = declared.or((name == "_").then_some((0, 64))) {
            let Names { registers, count, .. } = &mut *self.names;
            let allocate = || Names::allocate(count, bits == 64);
            return Some(
                *self.touched.push_mut(*registers.entry((scope, name)).or_insert_with(allocate)),
            );
        }
        let constant = syntax::number(name).or(self.names.addresses.get(name).copied());
        Some(self.names.preset(constant.map(Preset::Constant).or(special(name))?))
    }

    pub fn register(&mut self, operand: usize) -> Option<Register> {
        self.named(self.text(operand)?)
    }

    /// The operands, if they are `N` registers.
    pub fn all<const N: usize>(&mut self) -> Option<[Register; N]> {
        let registers = (0..self.operand_count()).map(|operand| self.register(operand));
        registers.collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// The registers of an operand such as `{%r1, %r2}` or `%r1|%p1`, or the only one.
    pub fn vector(&mut self, operand: usize) -> Option<Vec<Register>> {
        self.list(self.text(operand)?)
    }

    pub fn list(&mut self, text: &'a str) -> Option<Vec<Register>> {
        let names = text.trim().trim_matches(['{', '}']).split([',', '|']);
        names.map(|name| self.named(name)).collect()
    }

    /// A predicate, and the value that makes the operand true.
    pub fn predicate(&mut self, text: &'a str) -> Option<(Register, bool)> {
        Some((self.named(text.trim_start_matches('!'))?, !text.starts_with('!')))
    }

    pub fn address(&mut self, operand: usize) -> Option<Address> {
        let inside = self.text(operand)?.strip_prefix('[')?.strip_suffix(']')?;
        let (base, offset) = inside.split_once('+').unwrap_or((inside, "0"));
        Some(Address { base: self.named(base)?, offset: syntax::number(offset)? })
    }

    /// `d = f(a)` in each lane.
    pub fn unary<A: Lane, D: Lane>(
        &mut self,
        f: impl Fn(A) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let [d, a] = self.all()?;
        Action::compute(move |registers, mask| {
            let a = registers.get(a);
            registers.set(d, mask, from_fn(|lane| f(a[lane])));
        })
    }

    /// `d = f(a, b)` in each lane.
    pub fn binary<A: Lane, B: Lane, D: Lane>(
        &mut self,
        f: impl Fn(A, B) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let [d, a, b] = self.all()?;
        Action::compute(move |registers, mask| {
            let (a, b) = (registers.get(a), registers.get(b));
            registers.set(d, mask, from_fn(|lane| f(a[lane], b[lane])));
        })
    }

    /// `d = f(a, b, c)` in each lane.
    pub fn ternary<A: Lane, C: Lane, D: Lane>(
        &mut self,
        f: impl Fn(A, A, C) -> D + Send + Sync + 'static,
    ) -> Decoded {
        let [d, a, b, c] = self.all()?;
        Action::compute(move |registers, mask| {
            let (a, b, c) = (registers.get(a), registers.get(b), registers.get(c));
            registers.set(d, mask, from_fn(|lane| f(a[lane], b[lane], c[lane])));
        })
    }

    /// `d = f([a, b, ...])` in each lane, on the bits of `count` sources of any width. This is the
    /// slow and general form.
    pub fn on_bits(
        &mut self,
        count: usize,
        f: impl Fn([u64; 4]) -> u64 + Send + Sync + 'static,
    ) -> Decoded {
        let d = self.register(0).filter(|_| self.operand_count() == count + 1)?;
        let sources: Vec<_> = (1..=count).map(|it| self.register(it)).collect::<Option<_>>()?;
        Action::compute(move |registers, mask| {
            let mut inputs = [[0; 32]; 4];
            inputs.iter_mut().zip(&sources).for_each(|(input, &it)| *input = registers.bits(it));
            registers.set_bits(d, mask, from_fn(|lane| f(from_fn(|source| inputs[source][lane]))));
        })
    }
}

impl Action {
    pub fn compute(
        f: impl Fn(&mut crate::machine::Registers, Mask) + Send + Sync + 'static,
    ) -> Decoded {
        Some(Self::Compute(Box::new(f)))
    }

    /// An effect that never has to wait, once its threads have met.
    pub fn effect(
        meeting: Meeting,
        f: impl Fn(&mut Block, usize, Mask) -> fault::Result + Send + Sync + 'static,
    ) -> Decoded {
        Self::waiting(meeting, move |block, warp, mask| f(block, warp, mask).map(|()| Step::Done))
    }

    pub fn waiting(
        meeting: Meeting,
        f: impl Fn(&mut Block, usize, Mask) -> fault::Result<Step> + Send + Sync + 'static,
    ) -> Decoded {
        Some(Self::Effect(meeting, Box::new(f)))
    }
}

fn instruction<'a>(
    statement: &Statement<'a>,
    scopes: &[Scope<'a>],
    names: &mut Names<'a>,
    chip: Chip,
) -> Option<Instruction> {
    let word = |text: &'a str| {
        let text = text.trim_start();
        text.split_at(text.find([' ', '\t', '\n', '{', '[']).unwrap_or(text.len()))
    };
    let (guard, rest) = statement.text.strip_prefix('@').map(word).unzip();
    let (name, operands) = word(rest.unwrap_or(statement.text));
    let mut parts = name.split('.');
    let mut decoder = Decoder {
        chip,
        opcode: parts.next()?,
        modifiers: parts.collect(),
        operands: syntax::operands(operands),
        scope: statement.scope,
        scopes,
        names,
        touched: Vec::new(),
    };
    let guard = match guard {
        Some(text) => Some(decoder.predicate(text)?),
        None => None,
    };
    let action = instructions::decode(&mut decoder).filter(|_| decoder.modifiers.is_empty())?;
    let source = format!("`{name}` on line {}", statement.line);
    Some(Instruction { action, guard, registers: decoder.touched, rank: 0, source })
}

pub fn kernel<'a>(
    entry: &Entry<'a>,
    module: &[Variable<'a>],
    chip: Chip,
) -> Result<Kernel, String> {
    let (mut names, mut parameters, mut constants) = (Names::default(), Vec::new(), Vec::new());
    let (mut shared, mut local, mut parameter_bytes, mut constant_bytes) = (SHARED_START, 0, 0, 0);
    let mut variables: Vec<_> = module.iter().chain(&entry.variables).collect();
    // Dynamic shared memory, which has no size, follows the rest.
    variables.sort_by_key(|variable| variable.size.is_none());
    for &Variable { space, name, alignment, size, ref initial } in variables {
        let (end, window): (&mut usize, _) = match space {
            ".shared" => (&mut shared, 0),
            ".local" => (&mut local, 0),
            ".param" => (&mut parameter_bytes, 0),
            _ => (&mut constant_bytes, CONSTANT_WINDOW),
        };
        let start = end.next_multiple_of(alignment);
        *end = start + size.unwrap_or(0);
        names.addresses.insert(name, window + start as u64);
        if space == ".param" {
            parameters.push(start..*end);
        } else if window == CONSTANT_WINDOW {
            constants.resize(start, 0);
            constants.extend(initial);
            constants.resize(*end, 0);
        }
    }

    let mut instructions = Vec::new();
    for statement in &entry.statements {
        let unknown = || {
            let text = statement.text.split_whitespace().collect::<Vec<_>>().join(" ");
            format!(
                "the simulator does not know the instruction or an operand of `{text}`, on line {} of {}",
                statement.line, entry.name
            )
        };
        instructions
            .push(instruction(statement, &entry.scopes, &mut names, chip).ok_or_else(unknown)?);
    }
    let source = "the end of the kernel".into();
    instructions.push(Instruction {
        action: Action::Exit,
        guard: None,
        registers: vec![],
        rank: 0,
        source,
    });
    Ok(Kernel {
        name: entry.name.into(),
        instructions,
        parameters,
        presets: names.presets.into_iter().map(|(preset, register)| (register, preset)).collect(),
        // A spare one lets the last be read as 64 bits.
        registers: names.count + 1,
        constants,
        static_shared: shared - SHARED_START,
        local_bytes: local,
        max_threads: entry.max_threads.unwrap_or(1024),
    })
}
