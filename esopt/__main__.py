from esopt.cli import main

raise SystemExit(main())
