//! Shuffles and votes.

use crate::fault::require;
use crate::machine::lanes;
use crate::ptx::{Action, Decoded, Decoder, Meeting};
use std::array::from_fn;

pub fn exchange(op: &mut Decoder) -> Decoded {
    op.ignore(&["b32", "pred"]);
    let results = op.vector(0)?;
    if op.opcode == "activemask" {
        return Action::compute(move |registers, mask| registers.set(results[0], mask, [mask; 32]));
    }
    op.needs(&["sync"])?;
    let members = op.register(op.operand_count() - 1)?;
    let meeting = Meeting::Lanes(members);
    match (op.opcode, op.last(), &results[..]) {
        ("elect", None, &[leader, elected]) => Action::effect(meeting, move |block, warp, mask| {
            let (registers, first) = (&mut block.warps[warp].registers, mask.trailing_zeros());
            registers.set(leader, mask, [first; 32]);
            registers.set(elected, mask, from_fn(|lane| lane as u32 == first));
            Ok(())
        }),
        ("vote", Some(mode), &[result]) => {
            let predicate = op.predicate(op.text(1)?)?;
            let verdict: fn(u32, u32) -> u32 = match mode {
                "all" => |ayes, voters| (ayes == voters).into(),
                "any" => |ayes, _| (ayes != 0).into(),
                "uni" => |ayes, voters| (ayes == 0 || ayes == voters).into(),
                "ballot" => |ayes, _| ayes,
                _ => return None,
            };
            Action::effect(meeting, move |block, warp, mask| {
                let registers = &mut block.warps[warp].registers;
                let (ayes, members) = (registers.lanes_where(predicate), *registers.words(members));
                registers.set(result, mask, members.map(|it| verdict(ayes & it & mask, it & mask)));
                Ok(())
            })
        }
        ("shfl", Some(mode), _) => {
            // From a lane, its operand, and the bits that number its segment: the lane that it reads.
            let source: fn(i32, i32, i32) -> i32 = match mode {
                "up" => |lane, by, _| lane - by,
                "down" => |lane, by, _| lane + by,
                "bfly" => |lane, by, _| lane ^ by,
                "idx" => |lane, index, segment| lane & segment | index & !segment,
                _ => return None,
            };
            let (up, sources) =
                (mode == "up", [op.register(1)?, op.register(2)?, op.register(3)?, members]);
            Action::effect(meeting, move |block, warp, mask| {
                let registers = &mut block.warps[warp].registers;
                let [values, operands, limits, members] = sources.map(|it| *registers.words(it));
                let (mut taken, mut valid) = ([0; 32], [false; 32]);
                for lane in lanes(mask) {
                    let (clamp, segment) =
                        (limits[lane] as i32 & 31, limits[lane] as i32 >> 8 & 31);
                    let limit = lane as i32 & segment | clamp & !segment;
                    let from = source(lane as i32, operands[lane] as i32 & 31, segment);
                    valid[lane] = if up { from >= limit } else { from <= limit };
                    let from = if valid[lane] { from as usize } else { lane };
                    require!(
                        (mask & members[lane]) >> from & 1 == 1,
                        Misuse,
                        "lane {lane} shuffles from lane {from}, which is absent"
                    );
                    taken[lane] = values[from];
                }
                registers.set(results[0], mask, taken);
                results
                    .get(1)
                    .into_iter()
                    .for_each(|&predicate| registers.set(predicate, mask, valid));
                Ok(())
            })
        }
        _ => None,
    }
}
