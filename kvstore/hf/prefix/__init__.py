"""`PrefixCache`: the checkpoints that earlier requests left, in memory and on disk."""
