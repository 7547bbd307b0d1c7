"""A cost model: what a GPU would be asked to do, counted on meta tensors. Every time that it gives is an estimate."""
