"""From sources to files to records. Nothing here guesses a type or changes a character, line ends aside."""
