//! The walk over a pickle's objects that names its tensors and plain values.
//!
//! An object that is referred to twice is listed under both names, as tied weights must be. Two
//! things keep that from running away: objects that refer to each other in a cycle are entered once
//! each, and all work is paid for from a [`Budget`].

use std::fmt::Write as _;

use hashbrown::{HashMap, HashSet};

use super::computed::or_unreadable;
use super::members::{self, MemberKey, Members};
use super::pickle::{Graph, Id, Object};
use super::storage::{Container, View};
use super::{numpy, plain, rebuild};
use crate::error::{ErrorKind, Quoted, Result, bail, error};
use crate::format::{Catalog, Format, Input, UNNAMED, Value};
use crate::limits::{AllocBudget, Limits, within};

/// Bounds the work of a walk, counted in bytes of names and values and a fixed cost for each step.
pub struct Budget<'l> {
    spent: u64,
    allowed: u64,
    limits: &'l Limits,
    budget: AllocBudget,
}

impl<'l> Budget<'l> {
    pub const STEP: usize = 64;
    const ENTRY: usize = 256;

    /// What any file may cost, and what each byte of its pickles adds to that.
    const BASE: u64 = 32 << 20;
    const PER_BYTE: u64 = 256;

    pub fn new(limits: &'l Limits) -> Self {
        Self { spent: 0, allowed: Self::BASE, limits, budget: AllocBudget::default() }
    }

    pub fn allow_for(&mut self, graph: &Graph) {
        self.allowed =
            self.allowed.saturating_add(graph.pickle_len().saturating_mul(Self::PER_BYTE));
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        let Self { spent, allowed, limits, budget } = self;
        *spent += bytes as u64;
        if spent > allowed {
            bail!(
                LimitExceeded,
                "the pickle repeats shared objects so often that they expand to more than the \
                 limit for its size allows ({allowed} bytes)"
            );
        }
        within!(limits.header_bytes, *spent, "bytes of names and values")?;
        budget.reach(*spent)
    }
}

/// A catalog in the making, in which no two things get the same name.
pub struct Listing<'a> {
    catalog: Catalog,
    limits: &'a Limits,
    budget: Budget<'a>,
    unreadable: HashSet<String>,
    /// The last number given to each name that has been wanted more than once.
    repeated_tensors: HashMap<String, u64>,
    repeated_values: HashMap<String, u64>,
}

impl<'a> Listing<'a> {
    pub fn new(format: Format, input: &Input<'a>) -> Self {
        Self {
            catalog: Catalog::new(format, input),
            budget: Budget::new(input.limits),
            limits: input.limits,
            unreadable: HashSet::new(),
            repeated_tensors: HashMap::new(),
            repeated_values: HashMap::new(),
        }
    }

    /// Lists what `root`, an object of `graph`, holds. Under a `prefix`, only its tensors are listed.
    pub fn add(
        &mut self,
        graph: &Graph,
        root: Object<'_>,
        container: &Container<'_>,
        prefix: Option<&str>,
    ) -> Result<()> {
        self.budget.allow_for(graph);
        let mut walk = Walk {
            listing: self,
            container,
            name: String::new(),
            path: Vec::new(),
            open: Vec::new(),
            open_at: HashMap::new(),
            on_path: HashSet::new(),
            listed: HashSet::new(),
            exhausted: HashSet::new(),
        };
        let place = Place { name_len: None, interest: Interest::Everything };
        walk.visit(place, prefix.map_or(MemberKey::Same, MemberKey::Private), root)?;
        walk.run()
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub fn catalog_mut(&mut self) -> &mut Catalog {
        &mut self.catalog
    }

    pub fn finish(self) -> Catalog {
        self.catalog
    }

    fn add_tensor(&mut self, name: &str, view: Result<View>) -> Result<()> {
        let Self { catalog, unreadable, repeated_tensors, .. } = self;
        let is_taken = |name: &str| catalog.find(name).is_some() || unreadable.contains(name);
        let renamed = rename(name, repeated_tensors, is_taken);
        let name = renamed.as_deref().unwrap_or(name);
        let add = |view: View| {
            let added = view.operand().and_then(|operand| operand.add_to(catalog, name));
            if view.computed.is_some() {
                or_unreadable("quantized or sparse", added)
            } else {
                added
            }
        };
        match view.and_then(add) {
            Err(why) if why.kind() == ErrorKind::Unsupported => {
                unreadable.insert(name.to_owned());
                catalog.push_unreadable(name, &why)
            }
            added => added.map_err(|error| error.in_tensor(name)),
        }
    }

    fn add_value(&mut self, name: &str, value: Value) {
        let metadata = &mut self.catalog.metadata;
        let renamed = rename(name, &mut self.repeated_values, |name| metadata.get(name).is_some());
        metadata.insert(renamed.as_deref().unwrap_or(name), value);
    }
}

/// Finds a free name, `name#2` or later, if `name` is taken.
fn rename(
    name: &str,
    repeats: &mut HashMap<String, u64>,
    is_taken: impl Fn(&str) -> bool,
) -> Option<String> {
    if !is_taken(name) {
        return None;
    }
    let number = repeats.entry_ref(name).or_insert(1);
    loop {
        *number += 1;
        let renamed = format!("{name}#{number}");
        if !is_taken(&renamed) {
            return Some(renamed);
        }
    }
}

/// Where in the graph the walk is.
#[derive(Clone, Copy)]
struct Place {
    /// How much of the walk's name is this place's. The root has no name, not even an empty one.
    name_len: Option<usize>,
    interest: Interest,
}

/// What is listed at a place and below it, from most to least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Interest {
    Everything,
    Tensors,
    NewTensors,
}

/// An object whose members are being visited.
struct Frame<'g> {
    /// `None` for a key and its value, which are no object of their own.
    object: Option<Object<'g>>,
    members: Members<'g>,
    place: Place,
    /// Its position among the open objects.
    position: usize,
    /// The earliest open object that it leads back to.
    reaches: usize,
    tensors_before: usize,
}

struct Walk<'w, 'a, 'g> {
    listing: &'w mut Listing<'a>,
    container: &'w Container<'w>,
    name: String,
    path: Vec<Frame<'g>>,
    on_path: HashSet<Id>,
    /// The objects on the path, and those that were left but lead back to it. This is the stack of
    /// Tarjan's algorithm: objects in a cycle stay open until the first of them is left.
    open: Vec<Id>,
    open_at: HashMap<Id, usize>,
    /// The tensors that have a name.
    listed: HashSet<Id>,
    /// Instances in which a search found no tensor. A configuration that every layer refers to is
    /// of interest only once.
    exhausted: HashSet<(Id, Interest)>,
}

impl<'g> Walk<'_, '_, 'g> {
    fn run(&mut self) -> Result<()> {
        while let Some(frame) = self.path.last_mut() {
            let holder = frame.place;
            match frame.members.next() {
                Some((key, member)) => self.visit(holder, key, member)?,
                None => self.leave(),
            }
        }
        Ok(())
    }

    fn visit(&mut self, holder: Place, key: MemberKey<'g>, object: Object<'g>) -> Result<()> {
        let mut place = holder;
        self.name.truncate(holder.name_len.unwrap_or(0));
        if !matches!(key, MemberKey::Same) {
            self.name.extend(holder.name_len.map(|_| '.'));
        }
        match key {
            MemberKey::Same => {}
            MemberKey::Position(position) => _ = write!(self.name, "{position}"),
            MemberKey::Attribute(name)
            | MemberKey::Private(name)
            | MemberKey::Internal(name)
            | MemberKey::Registered(name) => self.name += name,
            MemberKey::Item(key, position) => match plain::key(key, &mut self.listing.budget)? {
                Some(name) => self.name += &name,
                None => {
                    _ = write!(self.name, "{position}");
                    return self.enter_pair(holder, key, object);
                }
            },
        }
        if !matches!(key, MemberKey::Same) {
            place.name_len = Some(self.name.len());
        }
        place.interest = holder.interest.max(match key {
            MemberKey::Private(_) => Interest::Tensors,
            MemberKey::Internal(_) => Interest::NewTensors,
            _ => Interest::Everything,
        });
        self.listing.budget.spend(Budget::STEP + self.name.len() - holder.name_len.unwrap_or(0))?;

        if let Some(&position) = self.open_at.get(&object.id()) {
            self.reach(position);
            // A module's children have the names that its `state_dict` gives them, come what may.
            if !matches!(key, MemberKey::Registered(_)) || self.on_path.contains(&object.id()) {
                return Ok(());
            }
        }
        match self.list(place, object)? {
            Some(members) => self.enter(place, Some(object), members),
            None => Ok(()),
        }
    }

    /// Lists `object` if it is a tensor or a plain value, and gives what remains to be visited.
    fn list(&mut self, place: Place, object: Object<'g>) -> Result<Option<Members<'g>>> {
        let name = if place.name_len.is_some() { &self.name } else { UNNAMED };
        if place.interest == Interest::NewTensors && self.listed.contains(&object.id()) {
            return Ok(None);
        }
        if let Some(view) = rebuild::tensor(object, self.container, self.listing.limits) {
            self.listed.insert(object.id());
            let cost = |view: &View| {
                let operands = view.computed.as_ref().map_or(0, |it| it.operands.len());
                (1 + operands) * (Budget::ENTRY + view.shape.len() * 16)
            };
            self.listing.budget.spend(view.as_ref().map_or(Budget::ENTRY, cost) + name.len())?;
            self.listing.add_tensor(name, view)?;
            return Ok(members::of_tensor(object));
        }
        if self.exhausted.contains(&(object.id(), place.interest)) {
            return Ok(None);
        }
        if let Some(record) = object.record().filter(|&record| numpy::is_foreign_array(record)) {
            let (module, class) = record.callee.global().unwrap_or_default();
            let (module, class) = (Quoted(module), Quoted(class));
            let why = error!(Unsupported, "it is an array of an unknown kind, {class} of {module}");
            self.listed.insert(object.id());
            self.listing.budget.spend(Budget::ENTRY + name.len() + why.message().len())?;
            self.listing.add_tensor(name, Err(why))?;
            return Ok(members::members(object));
        }
        let value = match place.interest {
            Interest::Everything => plain::value(object, &mut self.listing.budget)?,
            _ => None,
        };
        let Some(value) = value else { return Ok(members::members(object)) };
        self.listing.budget.spend(Budget::ENTRY + 2 * name.len())?;
        self.listing.add_value(name, value);
        Ok(None)
    }

    /// Visits a value and then its key, which is an object that may be or hold a tensor. An
    /// optimizer that is pickled whole has its parameters for keys.
    fn enter_pair(&mut self, holder: Place, key: Object<'g>, value: Object<'g>) -> Result<()> {
        let place = Place { name_len: Some(self.name.len()), ..holder };
        let members = [(MemberKey::Same, value), (MemberKey::Private("key"), key)];
        self.enter(place, None, Box::new(members.into_iter()))
    }

    fn enter(
        &mut self,
        place: Place,
        object: Option<Object<'g>>,
        members: Members<'g>,
    ) -> Result<()> {
        let limits = self.listing.limits;
        within!(limits.nesting, self.path.len() + 1, "levels of nested objects")?;
        let position = self.open.len();
        if let Some(id) = object.map(Object::id) {
            self.on_path.insert(id);
            if self.open_at.try_insert(id, position).is_ok() {
                self.open.push(id);
            }
        }
        let tensors_before = self.listing.catalog.members();
        self.path.push(Frame {
            object,
            members,
            place,
            position,
            reaches: position,
            tensors_before,
        });
        Ok(())
    }

    fn leave(&mut self) {
        let Some(frame) = self.path.pop() else { return };
        if let Some(object) = frame.object {
            self.on_path.remove(&object.id());
        }
        if frame.reaches < frame.position {
            return self.reach(frame.reaches);
        }
        for id in self.open.drain(frame.position..) {
            self.open_at.remove(&id);
        }
        let has_state = |object: &Object<'_>| object.record().is_some_and(|r| r.state.is_some());
        if let Some(instance) = frame.object.filter(has_state)
            && self.listing.catalog.members() == frame.tensors_before
        {
            self.exhausted.insert((instance.id(), frame.place.interest));
        }
    }

    /// Notes that the innermost object leads to the open object at `position`.
    fn reach(&mut self, position: usize) {
        if let Some(frame) = self.path.last_mut() {
            frame.reaches = frame.reaches.min(position);
        }
    }
}
