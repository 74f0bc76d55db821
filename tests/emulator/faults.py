"""What the emulator raises."""


class Fault(Exception):
    """Something that would be wrong on the real part. `place` says where it happened."""

    kind = "fault"
    place = None

    def __str__(self):
        return f"{self.kind}: {self.args[0]}" + (f"\n  in {self.place}" if self.place else "")


class Race(Fault):
    kind = "race"


class Deadlock(Fault):
    kind = "deadlock"


class Unwritten(Fault):
    kind = "read of unwritten memory"


class Freed(Fault):
    kind = "use of freed memory"


class OutOfBounds(Fault):
    kind = "access out of bounds"


class OverBudget(Fault):
    kind = "over budget"


class Illegal(Fault):
    """The kernel breaks a rule of the ISA, such as one on alignment."""

    kind = "illegal use"


class Unsupported(Fault):
    """The emulator doesn't know this form, which says nothing about the kernel."""

    kind = "unsupported"
