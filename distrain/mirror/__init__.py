"""`checkpoint.mirror`: a run's copy in an object store. docs/object-stores.md describes it."""
