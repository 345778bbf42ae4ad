"""CPU kernels. A model's operations are recorded once on a `Tape`, which threads then replay without Python."""
