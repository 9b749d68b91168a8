//! Decides which records a query of subnet administration selects. One matcher serves every kind, from its table.

use wire::mad::records::{EXACTLY, GREATER, LESS, Record, rate_speed};
use wire::mad::{Field, Rule};

/// A template record, and the component mask that says which of its fields must match.
#[derive(Clone, Copy, Debug)]
pub struct Query<'a> {
    pub kind: Record,
    pub mask: u64,
    pub template: &'a [u8],
}

impl Query<'_> {
    pub fn has(&self, fields: &[Field]) -> bool {
        fields.iter().all(|field| self.mask & field.mask != 0)
    }

    pub fn get(&self, field: Field) -> Option<u128> {
        self.has(&[field]).then(|| field.get(self.template))
    }

    pub fn without(self, fields: &[Field]) -> Self {
        Self { mask: fields.iter().fold(self.mask, |mask, field| mask & !field.mask), ..self }
    }

    pub fn matches(&self, record: &[u8]) -> bool {
        let mut previous = Field::at(0, 0);
        self.kind.components().enumerate().all(|(index, component)| {
            let field = Field { offset: previous.offset + previous.bits, bits: component.bits, mask: 1 << index };
            let selector = std::mem::replace(&mut previous, field);
            !self.has(&[field]) || self.accepts(component.rule, field, selector, record)
        })
    }

    fn accepts(&self, rule: Rule, field: Field, selector: Field, record: &[u8]) -> bool {
        if field.bits > 128 {
            return rule == Rule::Ignored || self.template.get(field.range()) == record.get(field.range());
        }
        let (wanted, found) = (field.get(self.template), field.get(record));
        let select = |wanted: u128, found: u128| match self.get(selector).unwrap_or(EXACTLY) {
            GREATER => found > wanted,
            LESS => found < wanted,
            EXACTLY => found == wanted,
            // This selector asks for the best value available, so every value matches.
            _ => true,
        };
        match rule {
            Rule::Equal => found == wanted,
            Rule::Ignored => true,
            Rule::AllBits => found & wanted == wanted,
            Rule::Partition => (found ^ wanted) & 0x7fff == 0,
            Rule::Selected => select(wanted, found),
            Rule::SelectedRate => select(rate_speed(wanted).unwrap_or(0), rate_speed(found).unwrap_or(0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use wire::mad::records::path::*;

    use super::*;

    fn selects(asked: &[(Field, u128)]) -> bool {
        let record = with(&[(DLID, 7), (MTU, 4), (RATE, 5), (PKEY, 0xffff)]);
        let mask = asked.iter().map(|(field, _)| field.mask).sum();
        Query { kind: Record::PATH, mask, template: &with(asked) }.matches(&record)
    }

    #[test]
    fn only_selected_components_count() {
        assert!(selects(&[]) && selects(&[(DLID, 7), (PKEY, 0x7fff), (PATHS, 3)]));
        assert!(!selects(&[(DLID, 8)]) && !selects(&[(PKEY, 0x8001)]));
    }

    #[test]
    fn selectors_compare_sizes_and_rates_compare_by_speed() {
        assert!(selects(&[(MTU_SELECTOR, GREATER), (MTU, 3)]) && !selects(&[(MTU_SELECTOR, GREATER), (MTU, 4)]));
        assert!(selects(&[(MTU, 4)]) && !selects(&[(MTU, 3)]) && selects(&[(MTU_SELECTOR, 3), (MTU, 1)]));
        // Code 5 is 5 Gb/s, and code 3 is 10 Gb/s.
        assert!(selects(&[(RATE_SELECTOR, LESS), (RATE, 3)]) && !selects(&[(RATE_SELECTOR, GREATER), (RATE, 3)]));
    }
}
