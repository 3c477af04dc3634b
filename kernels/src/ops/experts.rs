//! A mixture of experts (MoE): top-k routing, and running each expert once on the rows that chose it.
//!
//! A row of routes holds the chosen experts' numbers, then their weights.

use super::{
    Op, check_indexes,
    rowwise::{each_row, spread},
};
use crate::{Result, array::Arguments, math, simd::Simd};
use std::mem;

/// Chooses each row's top-k experts and their weights.
///
/// Arrays: routes `[rows, 2 × k]`, logits `[rows, experts]`, optionally a bias `[1, experts]` that sways the
/// choice but not the weights, and optionally factors `[1, experts]`. Numbers: whether there is a bias,
/// the kind of [`scores`], groups, groups kept, how many of a group's best scores
/// rank it, whether the weights are made to sum to 1, and a factor for them.
pub fn route<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (routes, logits) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
    let bias = arguments.flag()?.then(|| arguments.table::<f32>(Some(logits.width))).transpose()?;
    let factors = arguments.optional::<f32>(Some(logits.width))?;
    let (kind, groups, kept) = (arguments.count()?, arguments.count()?, arguments.count()?);
    let (ranking, normalize, factor) = (arguments.count()?, arguments.flag()?, arguments.number()? as f32);
    require!(kept <= groups && logits.width.is_multiple_of(groups), "the groups do not fit the experts");
    let (chosen, members) = (routes.width / 2, logits.width / groups);
    let possible = routes.width == 2 * chosen && chosen <= kept * members && ranking <= members;
    require!(possible, "{kept} groups of {members} are too few experts");
    Ok(Box::new(move |machine, rows| {
        each_row(simd, machine, routes, rows, |row, routes| {
            let scores = scores(logits.row(row), kind);
            let merit =
                |expert: usize| scores[expert] + bias.as_ref().map_or(0.0, |bias| bias.row(0)[expert]);
            let experts_of = |group: usize| group * members..(group + 1) * members;
            let group_merit = |group| best(experts_of(group), ranking, merit).into_iter().map(merit).sum();
            let experts =
                best(best(0..groups, kept, group_merit).into_iter().flat_map(experts_of), chosen, merit);
            let total = experts.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20;
            for (place, expert) in experts.into_iter().enumerate() {
                routes[place] = expert as f32;
                let own = factors.as_ref().map_or(1.0, |factors| factors.row(0)[expert]);
                routes[chosen + place] = scores[expert] / if normalize { total } else { 1.0 } * own * factor;
            }
        });
        Ok(())
    }))
}

/// Looks each row's experts up by its token, and weighs them by their scores. An expert that is named again
/// gets that weight too, and the repeat becomes a number that no expert has.
///
/// Arrays: routes `[rows, 2 × k]`, logits `[rows, experts]`, token ids `[rows, 1]` of `i32`, the table
/// `[1, vocabulary × k]`. Numbers: the kind of [`scores`], whether the weights sum to 1, and a factor for them.
pub fn route_by_token<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (routes, logits) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
    let (ids, table) = (arguments.input::<i32>(Some(1))?, arguments.table::<f32>(None)?);
    let (kind, normalize, factor) = (arguments.count()?, arguments.flag()?, arguments.number()? as f32);
    let chosen = routes.width / 2;
    require!(chosen > 0 && routes.width == 2 * chosen, "the routes are not pairs");
    check_indexes("expert", table.row(0).iter().map(|&expert| expert as i32), logits.width)?;
    Ok(Box::new(move |machine, rows| {
        check_indexes("token", (0..rows).map(|row| ids.row(row)[0]), table.width / chosen)?;
        each_row(simd, machine, routes, rows, |row, routes| {
            let scores = scores(logits.row(row), kind);
            let experts = &table.row(0)[ids.row(row)[0] as usize * chosen..][..chosen];
            let total = experts.iter().map(|&expert| scores[expert as usize]).sum::<f32>() + 1e-20;
            for (place, expert) in experts.iter().enumerate() {
                let times = experts.iter().filter(|&other| other == expert).count() as f32;
                let weight = times * scores[*expert as usize] / if normalize { total } else { 1.0 } * factor;
                let is_repeat = experts[..place].contains(expert);
                (routes[place], routes[chosen + place]) =
                    if is_repeat { (logits.width as f32, 0.0) } else { (*expert, weight) };
            }
        });
        Ok(())
    }))
}

/// The kinds are numbered as in `shardline.graph.attributes`: a softmax, sigmoids, and roots of softplus.
#[inline(always)]
fn scores(logits: &[f32], kind: usize) -> Vec<f32> {
    match kind {
        1 => return logits.iter().map(|&logit| math::sigmoid(logit)).collect(),
        2 => return logits.iter().map(|&logit| math::softplus(logit).sqrt()).collect(),
        _ => {}
    }
    let highest = math::max(logits);
    let mut scores: Vec<_> = logits.iter().map(|logit| math::exp(logit - highest)).collect();
    let total = math::sum_of(&scores, |score| score);
    scores.iter_mut().for_each(|score| *score /= total);
    scores
}

/// Returns the `count` best candidates, best first. Of equals, the lower number wins.
fn best(candidates: impl Iterator<Item = usize>, count: usize, merit: impl Fn(usize) -> f32) -> Vec<usize> {
    let mut rated: Vec<_> = candidates.map(|candidate| (merit(candidate), candidate)).collect();
    let order = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
    if count < rated.len() {
        rated.select_nth_unstable_by(count, order);
        rated.truncate(count);
    }
    rated.sort_unstable_by(order);
    rated.into_iter().map(|(_, candidate)| candidate).collect()
}

/// A row adds its experts' results in the order of their numbers, whatever the other rows chose.
///
/// Programs: one for each local expert, from `expert_in` to `expert_out`. Arrays: out and x `[rows, hidden]`,
/// routes `[rows, 2 × k]`, expert_in and expert_out `[rows, hidden]`, and optionally the adapters' slots
/// `[rows, 1]` with a place for those of one expert's rows. Numbers: the first local expert.
pub fn experts<S: Simd>(simd: S, arguments: &mut Arguments) -> Result<Op> {
    let (out, x) = (arguments.output::<f32>()?, arguments.input::<f32>(None)?);
    let routes = arguments.input::<f32>(None)?;
    let (expert_in, expert_out) = (arguments.output::<f32>()?, arguments.input::<f32>(Some(out.width))?);
    require!(expert_in.width == x.width, "the experts take {} inputs, not {}", expert_in.width, x.width);
    let slots = match arguments.optional::<f32>(Some(1))? {
        Some(all) => Some((all, arguments.output::<f32>()?)),
        None => None,
    };
    let (first, programs) = (arguments.count()?, mem::take(&mut arguments.programs));
    Ok(Box::new(move |machine, rows| {
        let mut choices = Vec::new();
        for row in 0..rows {
            let (experts, weights) = routes.row(row).split_at(routes.width / 2);
            let places = experts.iter().map(|&expert| (expert as usize).wrapping_sub(first));
            let local = places.zip(weights).filter(|(place, _)| *place < programs.len());
            choices.extend(local.map(|(place, &weight)| (place, row, weight)));
        }
        choices.sort_by_key(|&(place, ..)| place);
        let distinct = choices.windows(2).all(|pair| (pair[0].0, pair[0].1) != (pair[1].0, pair[1].1));
        require!(distinct, "a row chose an expert twice");
        each_row(simd, machine, out, rows, |_, out| out.fill(0.0));
        for batch in choices.chunk_by(|a, b| a.0 == b.0) {
            each_row(simd, machine, expert_in, batch.len(), |at, expert_in| {
                expert_in.copy_from_slice(x.row(batch[at].1))
            });
            if let Some((all, own)) = slots {
                each_row(simd, machine, own, batch.len(), |at, own| own[0] = all.row(batch[at].1)[0]);
            }
            programs[batch[0].0].run(machine, &[batch.len()])?;
            spread(simd, machine, batch.len(), out.width, |at| {
                let (_, row, weight) = batch[at];
                // SAFETY: a batch's rows are distinct, as checked above.
                let out = unsafe { out.row_mut(row) };
                out.iter_mut().zip(expert_out.row(at)).for_each(|(out, value)| *out += weight * value);
            });
        }
        Ok(())
    }))
}
