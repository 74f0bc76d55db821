"""The fast path. Support rules and launchers import without CuTe DSL; kernel modules need it."""
