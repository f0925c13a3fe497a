import sys

from k3s_shutdownd.cli.main import main

sys.exit(main())
