import sys

from slimerl.cli import main

sys.exit(main())
