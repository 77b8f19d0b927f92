"""The moves of the Gibbs samplers and their support. docs/architecture.md shows how to add one."""
