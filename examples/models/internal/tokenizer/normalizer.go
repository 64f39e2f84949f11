package tokenizer

import (
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
	"golang.org/x/text/unicode/rangetable"

	"github.com/fusegraph/fusegraph/examples/models/internal/settings"
)

// Version 0.23 of the library classifies characters by Unicode 8, and normalizes them by Unicode 9. Later ones pass as they are.
var classified, normalizable = rangetable.Assigned("8.0.0"), rangetable.Assigned("9.0.0")

// reclassified holds the classes of Unicode 8 that have changed since.
var reclassified = map[rune]*unicode.RangeTable{
	0x166D: unicode.P, 0x111C9: unicode.P, 0x1734: unicode.Mn, 0x1171E: unicode.Mn, 0x1885: unicode.L, 0x1886: unicode.L, 0xA9BD: unicode.Mc,
}

func in(r rune, classes ...*unicode.RangeTable) bool {
	if class, ok := reclassified[r]; ok {
		return slices.Contains(classes, class)
	}
	return unicode.In(r, classes...) && unicode.Is(classified, r)
}

var forms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func (t *Tokenizer) readNormalizer(o, config *settings.Object) func(string) string {
	var steps []func(string) string
	switch kind := settings.OneOf(o, "type", "", "Sequence", "BertNormalizer", "Precompiled", "Replace", "Lowercase", "NFC", "NFD", "NFKC", "NFKD"); kind {
	case "":
	case "Sequence":
		for _, each := range o.Children("normalizers") {
			steps = append(steps, t.readNormalizer(each, config))
		}
	case "BertNormalizer":
		if settings.Get(o, "clean_text", true) {
			steps = append(steps, clean)
		}
		if agreed(config, "tokenize_chinese_chars", settings.Get(o, "handle_chinese_chars", true)) {
			steps = append(steps, spaceIdeographs)
		}
		lowercase := agreed(config, "do_lower_case", settings.Get(o, "lowercase", true))
		if agreed(config, "strip_accents", settings.Get(o, "strip_accents", lowercase)) {
			steps = append(steps, normalForm(norm.NFD), stripAccents)
		}
		if lowercase {
			steps, t.lowercase = append(steps, lower), true
		}
	case "Precompiled":
		return readCharsMap(o)
	case "Replace":
		return readReplace(o)
	case "Lowercase":
		steps, t.lowercase = append(steps, lower), true
	default:
		steps, t.normalForm = append(steps, normalForm(forms[kind])), true
	}
	return chain(steps...)
}

// repetition matches the regular expressions that mean the same to Go as to the library.
var repetition = regexp.MustCompile(`^[^\\.^$|()\[*+?{](\+|\{[1-9],\})$`)

func readReplace(o *settings.Object) func(string) string {
	pattern, with := o.Child("pattern"), settings.Get(o, "content", "")
	if source := settings.Get(pattern, "Regex", ""); repetition.MatchString(source) {
		re := regexp.MustCompile(source)
		return func(text string) string { return re.ReplaceAllLiteralString(text, with) }
	}
	literal := settings.Get(pattern, "String", "")
	if literal == "" {
		o.Refuse("pattern", "what is implemented is a string, or a run of one character")
	}
	return func(text string) string { return strings.ReplaceAll(text, literal, with) }
}

func normalForm(form norm.Form) func(string) string {
	later := func(r rune) bool { return !unicode.Is(normalizable, r) }
	return func(text string) string {
		var out strings.Builder
		for _, part := range isolate(text, later) {
			if !strings.ContainsFunc(part, later) {
				part = form.String(part)
			}
			out.WriteString(part)
		}
		return out.String()
	}
}

// tooManyMarks reports whether package norm would break up a run of marks, which the library does not.
func tooManyMarks(text string) bool {
	return strings.Count(norm.NFKD.String(text), norm.GraphemeJoiner) > strings.Count(text, norm.GraphemeJoiner)
}

// lower uses Unicode's full mapping, without its rules of context.
func lower(text string) string { return strings.ToLower(strings.ReplaceAll(text, "İ", "i\u0307")) }

func clean(text string) string {
	return strings.Map(func(r rune) rune {
		switch {
		case r == unicode.ReplacementChar, in(r, unicode.Cc, unicode.Cf, unicode.Co) && r != '\t' && r != '\n' && r != '\r':
			return -1
		case unicode.IsSpace(r):
			return ' '
		}
		return r
	}, text)
}

var ideograph = regexp.MustCompile(`[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]`)

func spaceIdeographs(text string) string { return ideograph.ReplaceAllString(text, " $0 ") }

func stripAccents(text string) string {
	return strings.Map(func(r rune) rune {
		if in(r, unicode.Mn) {
			return -1
		}
		return r
	}, text)
}
