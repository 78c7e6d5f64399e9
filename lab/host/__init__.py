"""The host side of the lab: it builds kernels and guests, boots them and checks them."""
