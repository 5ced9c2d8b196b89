name: clues
