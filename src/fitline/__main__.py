import sys

from fitline.cli.main import main

sys.exit(main())
