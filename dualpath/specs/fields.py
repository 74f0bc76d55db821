"""Marks for the fields of an op's record, to use with `typing.Annotated`."""


class Hint:
    """The field is checked, but never changes the result. The torch op leaves it out."""


class Runtime:
    """The field is a float that kernels take at run time, so one graph serves any value."""
