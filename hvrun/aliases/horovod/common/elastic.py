from hvrun._elastic.retry import run
from hvrun._elastic.state import ObjectState, State
