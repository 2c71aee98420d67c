from hvrun._compat.loaders import AsyncDataLoaderMixin, BaseDataLoader
