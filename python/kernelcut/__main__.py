from kernelcut._cli import main

raise SystemExit(main())
