"""The closed-form stage of a twin: rebuild, by regression and by wiring neurons, what the norms did."""
