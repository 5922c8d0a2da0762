"""Noising, loss and backward step for each family of laws, written as IR over the lowered law."""
