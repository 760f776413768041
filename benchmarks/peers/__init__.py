"""Other implementations, each at its best. One that cannot run raises `AbsentError` with the reason."""
