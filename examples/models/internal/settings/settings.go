// Package settings reads JSON objects in which no key may go unnoticed: each is read, ignored by name, or refused.
package settings

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/fusegraph/fusegraph/internal/base/textfile"
)

// Object is a JSON object. It keeps the first mistake for Err, so that readers need not check each key.
// A key that is null counts as absent.
type Object struct {
	*file
	prefix  string // the keys that lead here
	members map[string]json.RawMessage
	seen    map[string]bool
}

type file struct {
	path    string
	objects []*Object
	err     error
}

// Decode reads a JSON file into a value.
func Decode[T any](path string) (value T, err error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	text, err := textfile.Decode(string(data))
	if err == nil {
		err = json.Unmarshal([]byte(text), &value)
	}
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		err = fmt.Errorf("line %d: %w", 1+strings.Count(text[:syntax.Offset], "\n"), err)
	}
	if err != nil {
		return value, fmt.Errorf("%s: %w", path, err)
	}
	return value, nil
}

// Read returns the object in a file.
func Read(path string) (*Object, error) {
	members, err := Decode[map[string]json.RawMessage](path)
	return (&file{path: path}).add("", members), err
}

// Empty stands for a file that is not there.
func Empty(path string) *Object { return (&file{path: path}).add("", nil) }

func (f *file) add(prefix string, members map[string]json.RawMessage) *Object {
	o := &Object{f, prefix, members, map[string]bool{}}
	f.objects = append(f.objects, o)
	return o
}

// Err returns the file's first mistake, which may be a key that nothing has asked for.
func (o *Object) Err() error {
	for _, each := range o.objects {
		for _, key := range slices.Sorted(maps.Keys(each.members)) {
			if !each.seen[key] && each.Has(key) {
				each.Refuse(key, "this key is not implemented; remove it if it does not change the model")
			}
		}
	}
	return o.err
}

// Refuse blames a key.
func (o *Object) Refuse(key, why string) {
	if o.err != nil {
		return
	}
	value := "not set"
	if o.Has(key) {
		compact, _ := json.Marshal(o.members[key]) // it has been parsed
		value = fmt.Sprintf("%.80s", compact)
	}
	o.err = fmt.Errorf("%s: %s%s is %s: %s", o.path, o.prefix, key, value, why)
}

// Has reports whether a key has a value.
func (o *Object) Has(key string) bool { return o.members[key] != nil && !o.Null(key) }

// Null reports whether a key is there, and null.
func (o *Object) Null(key string) bool { return string(o.members[key]) == "null" }

// Ignore accepts keys, which are separated by spaces, whatever their values.
func (o *Object) Ignore(keys string) {
	for key := range strings.FieldsSeq(keys) {
		o.seen[key] = true
	}
}

// IgnoreRest accepts every key.
func (o *Object) IgnoreRest() {
	for key := range o.members {
		o.seen[key] = true
	}
}

// Child returns the object under a key, or an empty one.
func (o *Object) Child(key string) *Object {
	return o.add(o.prefix+key+".", Get[map[string]json.RawMessage](o, key, nil))
}

// Children returns the list of objects under a key.
func (o *Object) Children(key string) (children []*Object) {
	for i, members := range Get[[]map[string]json.RawMessage](o, key, nil) {
		children = append(children, o.add(fmt.Sprintf("%s%s[%d].", o.prefix, key, i), members))
	}
	return children
}

// Get returns a key's value.
func Get[T any](o *Object, key string, absent T) (value T) {
	if o.seen[key] = true; !o.Has(key) {
		return absent
	}
	if err := json.Unmarshal(o.members[key], &value); err != nil {
		o.Refuse(key, err.Error())
		return absent
	}
	return value
}

// OneOf returns a key's value, and refuses any but the given ones. The first stands for an absent or refused one.
func OneOf[T comparable](o *Object, key string, allowed ...T) T {
	value := Get(o, key, allowed[0])
	if !slices.Contains(allowed, value) {
		text, _ := json.Marshal(allowed) // they are strings, numbers or booleans
		o.Refuse(key, fmt.Sprint("what is implemented is ", strings.ReplaceAll(string(text[1:len(text)-1]), ",", " or ")))
		return allowed[0]
	}
	return value
}

// Positive returns a positive value: that of the key, or 1 if that is refused.
func Positive[T int | float64](o *Object, key string, absent T) T {
	value := Get(o, key, absent)
	if value <= 0 {
		o.Refuse(key, "want a positive number")
		return 1
	}
	return value
}

// List returns a key's values, of which a single one may stand without brackets.
func List[T any](o *Object, key string, absent ...T) []T {
	if o.Has(key) && o.members[key][0] != '[' {
		return []T{Get(o, key, *new(T))}
	}
	return Get(o, key, absent)
}
