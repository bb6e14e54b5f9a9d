from sparkforest.cli.main import main

raise SystemExit(main())
