"""Tasks with right answers: indirect-object identification, lm-eval's benchmarks, and GLUE's format."""
