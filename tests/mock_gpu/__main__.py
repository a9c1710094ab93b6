import os
import sys

from tests.mock_gpu import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
