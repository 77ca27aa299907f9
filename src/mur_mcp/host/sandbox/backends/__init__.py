"""The ways to enforce a policy. Each is a `Backend` and a `Confinement`; `host.choice` lists them."""
