"""For launchers, as in `accelerate launch -m analyses.cli remove-norm ...`."""

from analyses.cli import main

raise SystemExit(main())
