"""`python -m hvrun`."""

from hvrun._cli.main import main

raise SystemExit(main())
