//! The rows that a call's record holds, in the order in which they were written.

use probe_common::path::{PathHeader, StepHeader};

#[derive(Clone, Copy)]
pub(super) struct Row<'r> {
    pub(super) site: usize,
    pub(super) stack: u64,
    pub(super) frame: u64,
    pub(super) time: u64,
    pub(super) word: u64,
    /// Rows are missing before it.
    pub(super) follows_gap: bool,
    pub(super) bytes: &'r [u8],
}

pub(super) struct Rows<'r> {
    pub(super) rows: Vec<Row<'r>>,
    pub(super) ends_in_gap: bool,
    /// How many were written, those that are missing too.
    pub(super) written: u64,
    /// The traced call's own identity, times and result.
    pub(super) frame: u64,
    pub(super) began: u64,
    pub(super) ended: u64,
    pub(super) word: u64,
}

fn number<const N: usize>(bytes: &[u8], offset: u32) -> Option<u64> {
    let own: &[u8; N] = bytes.get(offset as usize..)?.first_chunk()?;
    Some(own.iter().rev().fold(0, |sum, byte| sum << 8 | u64::from(*byte)))
}

impl<'r> Rows<'r> {
    /// `None` if the record is damaged.
    pub(super) fn of(record: &'r [u8], header: u32) -> Option<Self> {
        let field = |offset| number::<8>(record, header + offset);
        let (first, next, began) =
            (field(PathHeader::FIRST)?, field(PathHeader::NEXT)?, field(PathHeader::BEGAN)?);
        let mut rest =
            record.get(field(PathHeader::START)? as usize..field(PathHeader::END)? as usize)?;
        let mut numbered = Vec::new();
        while !rest.is_empty() {
            let length = number::<4>(rest, StepHeader::LENGTH)
                .filter(|it| *it >= StepHeader::SIZE.into())?;
            let bytes;
            (bytes, rest) = rest.split_at_checked(length as usize)?;
            let word = |offset| number::<8>(bytes, offset);
            let row = Row {
                site: number::<4>(bytes, StepHeader::SITE)? as usize,
                stack: word(StepHeader::STACK)?,
                frame: word(StepHeader::FRAME)?,
                time: word(StepHeader::TIME)?,
                word: word(StepHeader::WORD)?,
                follows_gap: false,
                bytes,
            };
            // A row that wasn't stored leaves an earlier call's in its place.
            let sequence = word(StepHeader::SEQUENCE)?;
            numbered.extend(
                (row.time >= began && (first..next).contains(&sequence)).then_some((sequence, row)),
            );
        }
        numbered.sort_by_key(|(sequence, _)| *sequence);
        let mut expected = first;
        let in_order = |(sequence, row): (u64, Row<'r>)| Row {
            follows_gap: std::mem::replace(&mut expected, sequence + 1) != sequence,
            ..row
        };
        let rows = numbered.into_iter().map(in_order).collect();
        let (frame, word) = (field(PathHeader::FRAME)?, field(PathHeader::WORD)?);
        Some(Self {
            rows,
            ends_in_gap: expected != next,
            written: next.saturating_sub(first),
            frame,
            began,
            ended: field(PathHeader::ENDED)?,
            word,
        })
    }
}
