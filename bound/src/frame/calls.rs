//! Calls: what they go to, what they are given, and what is known after them.

use super::recursive_exit::scan_for_exit;
use super::state::{RAX, STACK_ARGUMENTS, State};
use super::summary::{Call, Exit, Passed, Target, Trouble};
use super::value::{Base, FIRST_STACK_ARGUMENT, Owner, Value};
use super::walk::{Needs, Walk, is_padding};
use super::{Known, Progress};
use crate::image::{Image, Word};
use crate::libc;
use iced_x86::{Instruction, OpKind, Register};
use stackmon_binary::unwind::StackRow;

/// Where the ABI puts a function's first arguments, in order, as numbers of [`Value::Argument`].
pub(crate) fn argument_positions(word: u64) -> &'static [u8] {
    if word == 8 { &[7, 6, 2, 1, 8, 9] } else { &[16, 17, 18, 19, 20, 21] }
}

impl Walk<'_> {
    /// Says whether the call can return.
    pub fn call(
        &mut self,
        state: &mut State,
        instruction: &Instruction,
        known: &Known,
    ) -> Result<bool, Needs> {
        let (ip, word) = (instruction.ip(), self.image.word);
        let return_address = Value::Constant(instruction.next_ip());
        let value = match instruction.is_call_near() {
            true => Value::Constant(instruction.near_branch_target()),
            false => self.destination(state, instruction),
        };
        if instruction.is_call_near() && self.is_local_call(instruction) {
            self.has_local_call |= !self.image.binary.pops_own_address(instruction);
            self.machine.push(state, return_address, word);
            self.arrive(ip, instruction.near_branch_target(), state);
            return Ok(false);
        }
        if word == 4 && is_vsyscall(instruction) {
            // It goes to glibc's own stub, or to Linux's, which saves three registers.
            let stub = self.image.system_call_stub().map(Target::Function);
            self.note_calls(state, ip, stub.as_slice(), false, known)?;
            self.machine.usage.reach(state.rsp().lowered(16));
            return Ok(self.enter_kernel(state, instruction));
        }
        if let (Value::Constant(bytes), Value::Constant(callee)) = (state.register(RAX), value)
            && self.image.symbol(callee).ends_with("__rust_probestack")
        {
            // It touches the frame that its caller is about to make, from two words further down.
            self.machine.usage.reach(state.rsp().lowered(bytes as i64).lowered(2 * word as i64));
            self.machine.usage.has_probe_loop = true;
            return Ok(true);
        }

        let targets = self.targets(value);
        let exit = self.note_calls(state, ip, &targets, false, known)?;
        if exit.is_some_and(|exit| exit.returns_twice)
            || self.is_marked_as_returning_twice(instruction)
        {
            // It returns again, after any of the later writes to the frame.
            state.expose(Value::Stack(state.rsp()));
        }
        state.drop_slots_below_rsp();
        self.resume_after(state, exit.unwrap_or(Exit::standard(word)), return_address);
        self.enter_landing_pad(state, ip);
        let Some(exit) = exit else {
            self.dead_ends.push(instruction.next_ip());
            return Ok(false);
        };
        let popped = match self.consults_rules {
            true => {
                let is_opaque = targets.iter().any(|target| !matches!(target, Target::Function(_)));
                self.popped_by_rules(state, instruction, exit.popped_bytes, is_opaque)
            }
            false => Some(exit.popped_bytes),
        };
        state.set_rsp(state.rsp().raised(popped.unwrap_or(0)));
        Ok(popped.is_some())
    }

    /// With `-fcf-protection`, compilers put an `endbr` after each call that returns twice.
    fn is_marked_as_returning_twice(&self, call: &Instruction) -> bool {
        let next = self.image.binary.bytes_at(call.next_ip()).unwrap_or_default();
        matches!(next, [0xf3, 0x0f, 0x1e, 0xfa | 0xfb, ..])
    }

    /// Whether a call goes to a label of this function, and so is a push and a jump.
    fn is_local_call(&self, call: &Instruction) -> bool {
        let target = call.near_branch_target();
        let own = self.extent.as_ref().filter(|own| own.has_size && target != self.start);
        own.is_some_and(|own| own.addresses.contains(&target) && !self.image.is_start(target))
            || self.image.binary.pops_own_address(call)
    }

    pub fn targets(&mut self, value: Value) -> Vec<Target> {
        let words = match value {
            Value::Constant(address) => vec![Word::Number(address)],
            Value::Linked(slot) => vec![Word::Linked(slot)],
            Value::Choice(bits) => {
                self.machine.choices.addresses(bits).into_iter().map(Word::Number).collect()
            }
            Value::Entry(table) => match self.functions_in(table) {
                Some(targets) => return targets,
                None if table.origin.is_none() => return vec![Target::Pointer],
                None => return vec![Target::Unknown],
            },
            Value::Argument(argument) => return vec![Target::Argument(argument)],
            Value::Field { owner, offset } => return vec![Target::Field { owner, offset }],
            Value::Opaque => return vec![Target::Pointer],
            _ => return vec![Target::Unknown],
        };
        words.into_iter().filter_map(|word| Target::of(word, self.image)).collect()
    }

    pub fn target_at(&self, address: u64) -> Option<Target> {
        Target::of(Word::Number(address), self.image)
    }

    /// Records a call to each of `targets`, and gives what holds when it returns.
    pub fn note_calls(
        &mut self,
        state: &State,
        ip: u64,
        targets: &[Target],
        is_tail: bool,
        known: &Known,
    ) -> Result<Option<Exit>, Needs> {
        let callees = targets.iter().map(|&target| self.callee(target, known));
        let callees = callees.collect::<Result<Vec<_>, _>>()?;
        let rsp = state.rsp().raised(if is_tail { self.image.word as i64 } else { 0 });
        // A null pointer faults, but compilers do not know that.
        let mut exit = targets.is_empty().then(|| Exit::standard(self.image.word));
        if !is_tail {
            self.machine
                .usage
                .reach(rsp.lowered(self.image.word as i64 * i64::from(targets.is_empty())));
        }
        for (&target, (callee_exit, steering)) in targets.iter().zip(callees) {
            exit = Exit::either(exit, callee_exit);
            let arguments = self.arguments(state, steering, is_tail);
            let passed_on = arguments.iter().filter_map(|&(_, passed)| match passed {
                Passed::Argument(own) => Some(own),
                Passed::Constant(_) | Passed::Linked => None,
            });
            let called = match target {
                Target::Argument(own) | Target::Field { owner: Owner::Argument(own), .. } => {
                    Some(own)
                }
                _ => None,
            };
            passed_on.chain(called).for_each(|own| self.summary.steering_arguments |= 1 << own);

            let fresh =
                || Call { bytes: 0, is_below_alloca: false, is_tail, arguments: arguments.clone() };
            let call = self.summary.calls.entry((ip, target)).or_insert_with(fresh);
            call.bytes = call.bytes.max(rsp.depth.max(0) as u64);
            call.is_below_alloca |= rsp.base == Base::Dynamic;
            call.arguments.retain(|argument| arguments.contains(argument));
        }
        Ok(exit)
    }

    /// How a target returns, and which of its arguments may decide what it calls.
    fn callee(&self, target: Target, known: &Known) -> Result<(Option<Exit>, u32), Needs> {
        let standard = Exit::standard(self.image.word);
        let any = argument_bits(self.image.word);
        let start = match target {
            Target::Function(start) if !self.image.is_overridable(start) => start,
            Target::Function(_) | Target::Linked(_) => {
                let symbol = target.symbol(self.image);
                let exit = Exit { returns_twice: libc::returns_twice(symbol), ..standard };
                return Ok(((!libc::never_returns(symbol)).then_some(exit), any));
            }
            _ => return Ok((Some(standard), 0)),
        };
        let (exit, steering) = match known.get(&start).ok_or(Needs(start))? {
            Progress::Done(summary) => (summary.exit, summary.steering_arguments),
            Progress::Paused(exit) => (*exit.get_or_init(|| scan_for_exit(self.image, start)), any),
        };
        // What the C library is given must be known, though its code may only store that.
        let takes_callback =
            self.image.has_static_libc() && libc::takes_callback(self.image.symbol(start));
        Ok((exit, if takes_callback { any } else { steering }))
    }

    /// The `steering` arguments that are known, and any function that is passed as a constant.
    fn arguments(&self, state: &State, steering: u32, is_tail: bool) -> Vec<(u8, Passed)> {
        let word = self.image.word;
        let count = FIRST_STACK_ARGUMENT + if word == 4 { STACK_ARGUMENTS } else { 0 };
        let wanted = steering | argument_bits(word);
        let passed = |position: u8| {
            let steers = steering >> position & 1 == 1;
            let value = match position.checked_sub(FIRST_STACK_ARGUMENT) {
                None => state.register(position.into()),
                Some(index) => {
                    let above = (i64::from(index) + i64::from(is_tail)) * word as i64;
                    state.slot(state.rsp().raised(above), word)?
                }
            };
            match value {
                Value::Argument(own) if steers => Some(Passed::Argument(own)),
                Value::Linked(_) if steers => Some(Passed::Linked),
                Value::Constant(address) if steers || self.image.is_code(address) => {
                    Some(Passed::Constant(address))
                }
                _ => None,
            }
        };
        let positions = (0..count).filter(|position| wanted >> position & 1 == 1);
        positions.filter_map(|position| Some((position, passed(position)?))).collect()
    }

    /// Spoils what a callee may have changed.
    pub fn resume_after(&self, state: &mut State, exit: Exit, return_address: Value) {
        state.comparison = None;
        if let Some(number) = exit.return_address_in {
            state.set_register(number, return_address);
        }
        if !exit.is_thunk() {
            state.allow_for_stray_write(self.image);
        }
        let is_kept =
            |number| exit.preserved >> number & 1 == 1 || exit.return_address_in == Some(number);
        (0..16)
            .filter(|&number| !is_kept(number))
            .for_each(|number| state.set_register(number, Value::Opaque));
    }

    /// Where control goes on if the call at `ip` throws.
    pub fn find_landing_pad(&mut self, ip: u64) -> Option<u64> {
        if !self.image.has_landing_pads {
            return None;
        }
        // A symbol may span several ranges of CFI, each with a table of its own.
        let part = self.find_described_part(ip)?;
        if !self.pads.contains_key(&part) {
            let pads = self.image.binary.landing_pads(ip);
            if pads.is_none() {
                self.give_up(ip, Trouble::UnreadablePads);
            }
            self.pads.insert(part, pads.unwrap_or_default());
        }
        let pads = &self.pads[&part];
        let before = &pads[..pads.partition_point(|pad| pad.calls.start <= ip)];
        before.last().filter(|pad| pad.calls.contains(&ip)).map(|pad| pad.address)
    }

    fn enter_landing_pad(&mut self, state: &State, ip: u64) {
        let Some(pad) = self.find_landing_pad(ip) else { return };
        let mut state = state.clone();
        self.resume_after(&mut state, Exit::standard(self.image.word), Value::Opaque);
        let arguments = self.row_at(ip).map_or(0, |row| row.argument_bytes);
        state.set_rsp(state.rsp().raised(arguments as i64));
        self.arrive(ip, pad, &state);
    }

    /// What the CFI says that a call pops, or `None` if it shows that the call cannot return.
    /// `is_opaque` says that the callee's code was not read.
    fn popped_by_rules(
        &mut self,
        state: &State,
        call: &Instruction,
        expected: i64,
        is_opaque: bool,
    ) -> Option<i64> {
        let following = self.image.binary.decoder_at(call.next_ip()).into_iter();
        let next = following.take(16).find(|one| !is_padding(one)).map_or(0, |one| one.ip());
        let [before, after] = [call.ip(), next].map(|ip| self.row_at(ip).and_then(|row| row.depth));
        let rsp = state.rsp();
        match before.filter(|&depth| depth == rsp.depth && rsp.base == Base::Entry).zip(after) {
            Some((before, after)) if after != before - expected && after != before => {
                // A 32-bit function pops the pointer to a structure that it returns, and a `stdcall`
                // function all of its arguments.
                let may_pop =
                    after == before - 4 || is_opaque && after < before && next == call.next_ip();
                (self.image.word == 4 && may_pop).then_some(before - after)
            }
            _ => Some(expected),
        }
    }

    /// Where the range of CFI starts that holds `ip`.
    fn find_described_part(&mut self, ip: u64) -> Option<u64> {
        if !self.last_described_part.contains(&ip) {
            self.last_described_part = self.image.binary.described_function(ip)?;
        }
        Some(self.last_described_part.start)
    }

    pub fn row_at(&mut self, ip: u64) -> Option<&StackRow> {
        let binary = self.image.binary;
        let function = self.find_described_part(ip)?;
        let rows = self.rows.entry(function).or_insert_with(|| binary.stack_rows(ip));
        rows[..rows.partition_point(|row| row.addresses.start <= ip)].last()
    }
}

/// [`argument_positions`], as a bit for each.
pub(crate) fn argument_bits(word: u64) -> u32 {
    argument_positions(word).iter().fold(0, |bits, one| bits | 1 << one)
}

impl Target {
    /// Whether it is libc's `signal` or its like, and no namesake in a kernel.
    pub fn installs_handler(self, image: &Image) -> bool {
        (matches!(self, Self::Linked(_)) || image.has_static_libc())
            && libc::installs_handler(self.symbol(image))
    }

    /// Its mangled name, or nothing.
    pub fn symbol<'a>(self, image: &Image<'a>) -> &'a str {
        match self {
            Self::Function(start) => image.symbol(start),
            Self::Linked(slot) => image.import_at(slot).unwrap_or_default(),
            _ => "",
        }
    }

    /// What a call to `word` goes to, past any PLT stub. A null pointer goes nowhere.
    pub fn of(word: Word, image: &Image) -> Option<Self> {
        let slot = match word {
            Word::Number(address) => image.stub_slot(address),
            Word::Linked(_) => None,
        };
        match slot.map_or(Some(word), |slot| image.constant(slot, image.word)) {
            Some(Word::Linked(slot)) => Some(Self::Linked(slot)),
            Some(Word::Number(address)) if image.is_code(address) => Some(Self::Function(address)),
            Some(Word::Number(0)) => None,
            _ => Some(Self::Unknown),
        }
    }
}

/// `call *%gs:0x10`, with which 32-bit glibc makes a system call.
pub(crate) fn is_vsyscall(call: &Instruction) -> bool {
    call.op0_kind() == OpKind::Memory
        && call.segment_prefix() == Register::GS
        && call.memory_base() == Register::None
        && call.memory_displacement32() == 0x10
}
