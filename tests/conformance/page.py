def page(outcomes):
    return ""
