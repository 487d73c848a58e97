"""Our additions to the method. The five files of the paper import nothing from here."""
