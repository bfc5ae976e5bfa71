//! Parses an nginx config into directives, and follows its includes.

use std::iter::Peekable;
use std::path::Path;
use std::str::Chars;

use crate::files;

pub struct Directive {
    /// The file and the line, for messages.
    pub place: String,
    words: Vec<String>,
    pub block: Vec<Directive>,
}

impl Directive {
    /// Returns the name, followed by the arguments.
    pub fn words(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }

    pub fn is(&self, name: &str) -> bool {
        self.words.first().is_some_and(|own| own == name)
    }
}

/// An `include` stays in the result only if it finds no file. The includes of the `http` block are not followed, since nothing in it concerns a stream.
pub fn read(path: &Path) -> Result<Vec<Directive>, String> {
    Parser { folder: path.parent().unwrap_or(Path::new("")), files: 0 }.file(path, 0)
}

struct Parser<'a> {
    /// nginx resolves every relative include against the main file's folder.
    folder: &'a Path,
    files: usize,
}

impl Parser<'_> {
    fn file(&mut self, path: &Path, depth: usize) -> Result<Vec<Directive>, String> {
        self.files += 1;
        if self.files > MAX_FILES {
            return Err(format!("it includes more than {MAX_FILES} files"));
        }
        let text = files::read_proxy_file(path)?;
        let mut tokens = Tokens { path, characters: text.chars().peekable(), line: 1 };
        match self.block(&mut tokens, depth)? {
            (directives, None) => Ok(directives),
            (_, Some(_)) => Err(format!("{}: this }} closes nothing", tokens.place())),
        }
    }

    /// Returns the directives, and the closing brace or `None` at the end of the file.
    fn block(
        &mut self,
        tokens: &mut Tokens<'_>,
        depth: usize,
    ) -> Result<(Vec<Directive>, Option<Token>), String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "{}: blocks and includes are nested more than {MAX_DEPTH} deep",
                tokens.place()
            ));
        }
        let (mut directives, mut words) = (Vec::new(), Vec::<String>::new());
        loop {
            let token = tokens.next();
            let mut directive = Directive { place: tokens.place(), words: Vec::new(), block: Vec::new() };
            match token {
                Some(Token::Word(word)) => {
                    words.push(word);
                    continue;
                }
                None | Some(Token::Close) if words.is_empty() => return Ok((directives, token)),
                None | Some(Token::Close) => return Err(format!("{}: a ; is missing", directive.place)),
                Some(Token::End) => {}
                Some(Token::Open)
                    if words.first().is_some_and(|name| name == "http" || name.ends_with("_block")) =>
                {
                    tokens.skip_block()?;
                }
                Some(Token::Open) => match self.block(tokens, depth + 1)? {
                    (block, Some(_)) => directive.block = block,
                    (_, None) => return Err(format!("{}: this block is never closed", directive.place)),
                },
            }
            directive.words = std::mem::take(&mut words);
            match directive.words()[..] {
                ["include", pattern] => {
                    let files_before = self.files;
                    directives.extend(self.include(pattern, depth + 1)?);
                    directives.extend((self.files == files_before).then_some(directive));
                }
                _ => directives.push(directive),
            }
        }
    }

    fn include(&mut self, pattern: &str, depth: usize) -> Result<Vec<Directive>, String> {
        if !pattern.contains(['*', '?', '[']) {
            return self.file(&self.folder.join(pattern), depth);
        }
        let whole = Path::new(&glob::Pattern::escape(&self.folder.to_string_lossy())).join(pattern);
        let failed = |error: &dyn std::error::Error| format!("cannot include {pattern:?}: {error}");
        let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let mut directives = Vec::new();
        for path in glob::glob_with(&whole.to_string_lossy(), options).map_err(|error| failed(&error))? {
            directives.extend(self.file(&path.map_err(|error| failed(&error))?, depth)?);
        }
        Ok(directives)
    }
}

enum Token {
    Word(String),
    Open,
    Close,
    End,
}

struct Tokens<'a> {
    path: &'a Path,
    characters: Peekable<Chars<'a>>,
    line: usize,
}

impl Tokens<'_> {
    fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.line)
    }

    fn take_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        let character = self.characters.next_if(|character| wanted(*character))?;
        if character == '\n' {
            self.line += 1;
        }
        Some(character)
    }

    fn next(&mut self) -> Option<Token> {
        loop {
            return Some(match self.take_if(|_| true)? {
                '#' => {
                    while self.take_if(|character| character != '\n').is_some() {}
                    continue;
                }
                space if space.is_whitespace() => continue,
                '{' => Token::Open,
                '}' => Token::Close,
                ';' => Token::End,
                quote @ ('"' | '\'') => {
                    let word = self.word(String::new(), |_, next| next != quote);
                    self.take_if(|_| true);
                    Token::Word(word)
                }
                // The brace of `${name}` opens no block.
                first => Token::Word(self.word(first.into(), |word, next| {
                    !next.is_whitespace() && next != ';' && (next != '{' || word.ends_with('$'))
                })),
            });
        }
    }

    fn word(&mut self, mut word: String, continues: impl Fn(&str, char) -> bool) -> String {
        while let Some(character) = self.take_if(|next| continues(&word, next)) {
            word.extend(if character == '\\' { self.take_if(|_| true) } else { Some(character) });
        }
        word
    }

    fn skip_block(&mut self) -> Result<(), String> {
        let (start, mut depth) = (self.place(), 1);
        while depth > 0 {
            match self.next().ok_or_else(|| format!("{start}: this block is never closed"))? {
                Token::Open => depth += 1,
                Token::Close => depth -= 1,
                Token::Word(_) | Token::End => {}
            }
        }
        Ok(())
    }
}

const MAX_DEPTH: usize = 32;
const MAX_FILES: usize = 4096;
