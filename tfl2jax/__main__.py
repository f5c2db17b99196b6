"""python -m tfl2jax"""

from tfl2jax.cli import main

raise SystemExit(main())
