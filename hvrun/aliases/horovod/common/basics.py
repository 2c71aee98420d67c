from hvrun._compat.basics import HorovodBasics
