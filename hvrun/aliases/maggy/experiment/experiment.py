from hvrun._maggy.experiment import lagom
