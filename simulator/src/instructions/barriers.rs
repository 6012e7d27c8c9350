//! Barriers and fences.

use super::load_store::{ORDERING, in_shared};
use crate::machine::{Space, lanes};
use crate::ptx::{Action, Decoded, Decoder, Meeting, Step};

/// `bar.sync`, and `bar.warp.sync`.
pub fn named(op: &mut Decoder) -> Decoded {
    op.needs(&["sync"])?;
    op.ignore(&["cta", "aligned"]);
    let first = op.register(0)?;
    if op.has("warp") {
        return Action::effect(Meeting::Lanes(first), |block, warp, _| {
            block.races.order_lanes(warp);
            Ok(())
        });
    }
    let threads = if op.operand_count() == 2 { Some(op.register(1)?) } else { None };
    Action::waiting(Meeting::Warps(1), move |block, warp, mask| {
        let value =
            |register| block.warps[warp].registers.words(register)[mask.trailing_zeros() as usize];
        block.sync(warp, value(first), threads.map(|threads| value(threads) / 32))
    })
}

/// `mbarrier`.
pub fn counting(op: &mut Decoder) -> Decoded {
    op.needs(&["b64"])?;
    op.ignore(ORDERING);
    let space = op.find(Space::named).unwrap_or(Space::Generic);
    let verb = op
        .one_of(&["init", "arrive", "try_wait", "test_wait"])
        .or_else(|| op.one_of(&["expect_tx"]))?;
    let first = usize::from(!matches!(verb, "init" | "expect_tx"));
    let result = if first == 1 { op.register(0)? } else { op.named("_")? };
    let address = op.address(first)?;
    let number =
        if op.operand_count() > first + 1 { op.register(first + 1)? } else { op.named("1")? };

    if matches!(verb, "try_wait" | "test_wait") {
        // The state that an arrival gives is its phase, so both forms wait by parity.
        op.ignore(&["parity"]);
        return Action::waiting(Meeting::Nobody, move |block, warp, mask| {
            let (addresses, parities) =
                (address.of(block, warp), block.warps[warp].registers.bits(number));
            let (mut over, mut last) = ([false; 32], None);
            for lane in lanes(mask) {
                let same = last.filter(|&it: &usize| {
                    (addresses[it], parities[it]) == (addresses[lane], parities[lane])
                });
                over[lane] = match same {
                    Some(last) => over[last],
                    None => block.phase_is_over(
                        block.thread(warp, None),
                        in_shared(space, addresses[lane])?,
                        parities[lane],
                    )?,
                };
                last = Some(lane);
            }
            let warp = &mut block.warps[warp];
            warp.polling =
                !std::mem::take(&mut warp.timed_out) && !lanes(mask).any(|lane| over[lane]);
            if warp.polling {
                return Ok(Step::Blocked);
            }
            warp.registers.set(result, mask, over);
            Ok(Step::Done)
        });
    }

    let (initialises, arrives) = (verb == "init", verb == "arrive");
    let expects = verb == "expect_tx" || arrives && op.has("expect_tx");
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        let (addresses, numbers) =
            (address.of(block, warp), *block.warps[warp].registers.words(number));
        let mut phases = [0; 32];
        for lane in lanes(mask) {
            let (thread, number) = (block.thread(warp, Some(lane)), numbers[lane].into());
            let address = in_shared(space, addresses[lane])?;
            match (initialises, expects) {
                (true, _) => block.init_barrier(thread, address, number)?,
                (_, true) => {
                    phases[lane] = block.arrive(thread, mask, address, number, arrives.into())?
                }
                (_, false) => phases[lane] = block.arrive(thread, mask, address, 0, number)?,
            }
        }
        block.warps[warp].registers.set_bits(result, mask, phases);
        Ok(())
    })
}

pub fn fence(op: &mut Decoder) -> Decoded {
    op.ignore(ORDERING);
    op.ignore(&["cluster"]);
    let proxy = op.has("proxy") && op.has("async");
    let shared = op.find(Space::named).is_none_or(|space| space == Space::Shared);
    // Any other fence has nothing to do, since accesses are never reordered here.
    Action::effect(Meeting::Nobody, move |block, warp, mask| {
        if proxy && shared {
            block.races.fence_proxy(warp, mask);
        }
        Ok(())
    })
}
