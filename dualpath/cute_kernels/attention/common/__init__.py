"""The parts of attention that every architecture shares."""
