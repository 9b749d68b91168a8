"""The parts of `benches/compare`. To add a comparison, write a module like `one_host` and list it in `cli`."""
