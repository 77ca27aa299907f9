"""The ways to enforce a policy. Each is a `Backend` and a `Confinement`; `sandbox.choice` lists them."""
