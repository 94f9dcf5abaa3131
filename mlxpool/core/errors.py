"""What mlxpool raises when it declines a call on purpose. Any other error is a fault."""


class Declined(Exception):
    """An argument is one that mlxpool does not take."""


class BadValue(Declined, ValueError):
    pass


class BadType(Declined, TypeError):
    pass
