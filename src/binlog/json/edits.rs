//! Applies the edits of a partial JSON update to the value before it.
//! Only the containers on an edit's path are opened; the rest stays in its stored form.

use std::borrow::Cow;

use super::stored::{Budget, MAX_DEPTH, Value};
use super::text::{Members, put_value};
use crate::wire::codec::{Malformed, Reader};

const REPLACE: u8 = 0;
const INSERT: u8 = 1;
const REMOVE: u8 = 2;

type Member<'a> = (Cow<'a, [u8]>, Node<'a>);

enum Node<'a> {
    Stored(Value<'a>),
    Open { is_object: bool, members: Vec<Member<'a>> },
}

/// One step of a path.
enum Leg<'a> {
    Key(Cow<'a, [u8]>),
    Index(usize),
    BeforeLast(usize),
}

pub fn put_edited(before: &[u8], edits: &[u8], out: &mut Vec<u8>) -> Result<(), Malformed> {
    let budget = &mut Budget(before.len() + edits.len());
    let (mut root, mut reader) = (Node::Stored(Value::of_document(before)), Reader(edits));
    while !reader.is_empty() {
        let (operation, path) = (reader.u8()?, parse_path(reader.string()?)?);
        let value = match operation {
            REMOVE => &[],
            _ => reader.string()?,
        };
        let value = Node::Stored(Value::of_document(value));
        if operation == REPLACE {
            *root.find(&path, budget)? = value;
            continue;
        }
        let (last, parents) = path.split_last().ok_or(Malformed)?;
        let (is_object, members) = root.find(parents, budget)?.open(budget)?.ok_or(Malformed)?;
        match (operation, last, locate(is_object, members, last)?) {
            (REMOVE, _, Ok(at)) => drop(members.remove(at)),
            (INSERT, Leg::Key(key), Err(at)) => members.insert(at, (key.clone(), value)),
            (INSERT, Leg::Index(_) | Leg::BeforeLast(_), Ok(at) | Err(at)) => {
                members.insert(at, (Cow::default(), value));
            }
            _ => return Err(Malformed),
        }
    }
    root.put(budget, out)
}

/// Where a member is, or else where it would go. Keys are sorted by length first.
fn locate(
    is_object: bool,
    members: &[Member<'_>],
    leg: &Leg<'_>,
) -> Result<Result<usize, usize>, Malformed> {
    let count = members.len();
    Ok(match (leg, is_object) {
        (Leg::Key(key), true) => {
            members.binary_search_by(|(known, _)| (known.len(), known).cmp(&(key.len(), key)))
        }
        (Leg::Index(index), false) => (*index < count).then_some(*index).ok_or(count),
        (Leg::BeforeLast(back), false) => count.checked_sub(back.saturating_add(1)).ok_or(0),
        _ => return Err(Malformed),
    })
}

impl<'a> Node<'a> {
    /// Whether it is an object, and its members; `None` for a scalar.
    fn open(
        &mut self,
        budget: &mut Budget,
    ) -> Result<Option<(bool, &mut Vec<Member<'a>>)>, Malformed> {
        if let Self::Stored(value) = self
            && let Some(mut container) = value.container()?
        {
            let mut members = Vec::new();
            while let Some((key, member)) = container.next_member(budget)? {
                members.push((key.into(), Self::Stored(member)));
            }
            *self = Self::Open { is_object: container.is_object, members };
        }
        Ok(match self {
            Self::Open { is_object, members } => Some((*is_object, members)),
            Self::Stored(_) => None,
        })
    }

    fn find(&mut self, path: &[Leg<'_>], budget: &mut Budget) -> Result<&mut Self, Malformed> {
        let mut node = self;
        for leg in path {
            // What is not an array counts as an array of itself alone.
            let is_array = matches!(node.open(budget)?, Some((false, _)));
            if !is_array && matches!(leg, Leg::Index(0) | Leg::BeforeLast(0)) {
                continue;
            }
            let (is_object, members) = node.open(budget)?.ok_or(Malformed)?;
            let at = locate(is_object, members, leg)?.map_err(|_| Malformed)?;
            node = &mut members.get_mut(at).ok_or(Malformed)?.1;
        }
        Ok(node)
    }

    /// Open nodes lie no deeper than a path is long.
    fn put(&self, budget: &mut Budget, out: &mut Vec<u8>) -> Result<(), Malformed> {
        match self {
            Self::Stored(value) => put_value(*value, 0, budget, out)?,
            Self::Open { is_object, members } => {
                let mut list = Members::open(*is_object, out);
                for (key, member) in members {
                    list.start(key, out);
                    member.put(budget, out)?;
                }
                list.close(out);
            }
        }
        Ok(())
    }
}

/// Reads a path as the server prints it, such as `$.a[2]."b c"[last-1]`.
fn parse_path(path: &[u8]) -> Result<Vec<Leg<'_>>, Malformed> {
    let path = str::from_utf8(path).map_err(|_| Malformed)?;
    let (mut rest, mut legs) = (path.strip_prefix('$').ok_or(Malformed)?, Vec::new());
    let number = |digits: &str| digits.parse::<usize>().map_err(|_| Malformed);
    while !rest.is_empty() {
        let (leg, tail) = if let Some(cell) = rest.strip_prefix('[') {
            let (index, tail) = cell.split_once(']').ok_or(Malformed)?;
            let leg = match index.strip_prefix("last") {
                None => Leg::Index(number(index)?),
                Some("") => Leg::BeforeLast(0),
                Some(back) => Leg::BeforeLast(number(back.trim_start_matches('-'))?),
            };
            (leg, tail)
        } else {
            let member = rest.strip_prefix('.').ok_or(Malformed)?;
            if member.starts_with('"') {
                let mut strings = serde_json::Deserializer::from_str(member).into_iter::<String>();
                let key = strings.next().and_then(Result::ok).ok_or(Malformed)?;
                let tail = member.get(strings.byte_offset()..).ok_or(Malformed)?;
                (Leg::Key(key.into_bytes().into()), tail)
            } else {
                let (key, tail) = member.split_at(member.find(['.', '[']).unwrap_or(member.len()));
                (Leg::Key(key.as_bytes().into()), tail)
            }
        };
        if legs.len() == MAX_DEPTH {
            return Err(Malformed);
        }
        legs.push(leg);
        rest = tail;
    }
    Ok(legs)
}
