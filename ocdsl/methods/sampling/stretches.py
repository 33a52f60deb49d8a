"""The kernel of one long walk. It adds the weight of each stretch to the bin in which the stretch began.

The walk goes in blocks of steps, and a stretch begins with each. It goes back to its start when it meets a
wall or stops, which ends the stretches under way, and when it has strayed so far that none is under way.
"""

import math

from ocdsl.lowering.kernel import Lowering, Scope, Window, laid_out
from ocdsl.methods.sampling.ledger import Ledger
from ocdsl.methods.sampling.process import DT, END, LUCK, MIDDLE, Updates
from ocdsl.methods.sampling.stepping import react, update
from ocdsl.model.flat import size
from ocdsl_codegen import (
    BOOL,
    F64,
    I32,
    U32,
    U64,
    Kernel,
    Noise,
    Type,
    Value,
    maths,
    select,
)
from ocdsl_codegen.noise import uniform

LANES = 16
NOTHING = -1e300  # the logarithm of an empty sum


class WalkKernel:
    """A lane walks one leg, and has its own tables: `visits` by bin, and `logs` by age in blocks and bin."""

    def __init__(self, ledger: Ledger, real: Type) -> None:
        self.ledger, self.real, model = ledger, real, ledger.model
        self._states, self._noises = size(model.x), size(ledger.step.normals)
        k = self.kernel = Kernel("walk", LANES)
        self.lowering = Lowering(k, real, (model.time.symbol, MIDDLE, END, DT), exact=model.time.discrete)
        registers = [*model.x, *ledger.start()]
        self._memory = k.scratch("memory", real, size(registers))
        self._normals = k.scratch("normals", real, 4 * -(-self._noises // 2))
        self._places = {r: window for window, r in laid_out(Window(self._memory), registers)}
        self._ages, self._bins = k.scalar("ages", I32), k.scalar("bins", I32)
        # By the age of a stretch: its action so far, its bin or -1, and whether it has ended.
        self._actions, self._origins = k.scratch("actions", F64), k.scratch("origins", I32)
        self._ended, self._logs = k.scratch("ended", I32), k.output("logs", F64)
        with k.paths(1) as leg:
            self._leg, seed = leg.astype(I32), k.scalar("seed", U64)
            self._walk(*(Noise(seed, k.value(stream, U32), leg) for stream in (0, 1)))

    def _scope(self, half: Value | int = 0) -> Scope:
        noise = laid_out(Window(self._normals, half * self._noises), self.ledger.step.normals)
        return self.lowering.scope({**self._places, **{z: w for w, z in noise}}, self.kernel.value(0, I32))

    def _update(self, scope: Scope, updates: Updates) -> None:
        update(scope, self._places, updates)

    def _walk(self, noise: Noise, luck: Noise) -> None:
        k, starts, visits = (
            self.kernel,
            self.kernel.input("starts", self.real),
            self.kernel.output("visits", F64),
        )
        lost, blocks = k.variable(k.value(True, BOOL)), k.scalar("blocks", I32)
        undefined = k.output("undefined", F64)
        with k.loop(self._ages + 1) as age:
            self._origins[age], self._ended[age], self._actions[age] = -1, 1, 0
        with k.loop(blocks + self._ages) as block:
            for n in range(self._states):
                self._memory[n] = select(lost.value, starts[self._leg * self._states + n], self._memory[n])
            origin = self._origins[0] = select(block < blocks, self._bin(), -1)
            self._ended[0], self._actions[0] = 0, 0
            place = select(origin < 0, -1, self._leg * self._bins + origin)
            visits[place] += 1
            self._update(
                self._scope().inside({LUCK: uniform(luck.words(block)[0], self.real)}), self.ledger.start()
            )
            self._tally(k.value(0, I32), self._scope()(self.ledger.action()).astype(F64))
            self._block(noise, block)
            scope = self._scope()
            whole, live = scope(self.ledger.action()).astype(F64), scope(self.ledger.live, BOOL)
            undefined[self._leg] += maths.isnan(whole).astype(F64)
            live &= ~maths.isnan(whole)
            lost.value = ~(self._grow(whole, scope(self.ledger.so_far()).astype(F64), live) & live)

    def _bin(self) -> Value:
        """The nearest point of the lattice, or -1."""
        k, frame = self.kernel, self.kernel.input("frame", self.real)
        found, inside = k.value(0, I32), k.value(True, BOOL)
        for n in range(self._states):
            lower, density, count, periodic = (frame[4 * n + j] for j in range(4))
            place = maths.floor((self._memory[n] - lower) * density + 0.5)
            place = select(place.eq(count) & (periodic > 0), 0, place)
            found, inside = (
                found * count.astype(I32) + place.astype(I32),
                inside & (place >= 0) & (place < count),
            )
        return select(inside, found, -1)

    def _block(self, noise: Noise, block: Value) -> None:
        """Pairs of steps; or single ones of twice the length, on the same noise."""
        k, draws = self.kernel, -(-self._noises // 2)
        pairs, doubled = k.scalar("pairs", I32), k.scalar("doubled", I32) > 0
        with k.loop(pairs) as pair:
            with k.loop(draws) as draw:
                for n, z in enumerate(noise.normals((block * pairs + pair) * draws + draw, self.real)):
                    self._normals[4 * draw + n] = z
            with k.when(doubled), k.loop(self._noises) as j:
                self._normals[j] = (self._normals[j] + self._normals[j + self._noises]) * math.sqrt(0.5)
            with k.loop(2 - doubled.astype(I32)) as half:
                self._update(self._scope(half), self.ledger.updates())
                react(k, self.ledger.events(), self._places, lambda: self._scope(half))

    def _grow(self, whole: Value, running: Value, live: Value) -> Value:
        """Each stretch gets a block older. `whole` has the end cost too. Gives whether any is under way."""
        k = self.kernel
        busy = k.variable(k.value(False, BOOL))
        with k.loop(self._ages) as count:
            age = self._ages - count
            before, origin, ended = self._actions[age - 1], self._origins[age - 1], self._ended[age - 1] > 0
            self._origins[age], self._ended[age] = origin, (ended | ~live).astype(I32)
            self._actions[age] = before + select(ended, 0, select(live, running, whole))
            self._tally(age, before + select(ended, 0, whole))
            busy.value |= (origin >= 0) & ~ended
        return busy.value

    def _tally(self, age: Value, action: Value) -> None:
        origin = self._origins[age]
        counts = (origin >= 0) & (action < -NOTHING)
        place = select(counts, (self._leg * (self._ages + 1) + age) * self._bins + origin, -1)
        old, new = self._logs[place], select(counts, -action, 0)
        self._logs[place] = maths.maximum(old, new) + maths.log(
            1 + maths.exp(-maths.minimum(abs(old - new), 50))
        )
