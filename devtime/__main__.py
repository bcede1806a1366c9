from devtime.shell.cli import main

raise SystemExit(main())
