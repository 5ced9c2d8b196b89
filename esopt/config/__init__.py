"""Settings: `schema` declares them, `compose` makes them from arguments, and `stored` reads a run's own."""

from esopt.config import fields as fields
from esopt.config.es import ESConfig as ESConfig
from esopt.config.fields import validate as validate
from esopt.config.schema import *  # noqa: F403
from esopt.config.tasks import *  # noqa: F403
from esopt.config.watching import *  # noqa: F403
