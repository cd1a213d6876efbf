//! Elements to registers and back. A run of `pack` elements in row-major order is a group, which the text runs on.
//!
//! As in Triton, elements of under 32 bits share a register.

use smalti_ir::{BinaryOp, Builder, Op, Scalar, Type, Value};

use crate::term::{Term, Terms, integer_of};

pub struct Packing<'a> {
    tile: Type,
    pack: u32,
    /// A tile with one element for each group.
    groups: Term<'a>,
    /// By group and place, the place. Without it each element is a group of its own, and fills all its places.
    places: Option<Term<'a>>,
}

impl<'a> Packing<'a> {
    pub fn new(terms: &'a Terms, tile: &Type, pack: u32) -> Self {
        let builder = &mut *terms.0.borrow_mut();
        let elements = tile.elements() as u32;
        let is_grouped = pack > 1 && elements.is_multiple_of(pack);
        let shape = if is_grouped { &[elements / pack][..] } else { &tile.shape };
        let groups = terms.of(builder.constant(Type::tile(Scalar::I1, shape), 1));
        let places = is_grouped.then(|| {
            let row = builder.value(Op::Iota, &[], Type::tile(Scalar::I32, &[pack]));
            let row = builder.reshape(row, &[1, pack]);
            terms.of(builder.broadcast(row, &[elements / pack, pack]))
        });
        Self { tile: tile.clone(), pack, groups, places }
    }

    /// True for each group.
    pub fn groups(&self) -> Term<'a> {
        self.groups
    }

    fn per_register(&self, elem: Scalar) -> u32 {
        (32 / elem.bits()).clamp(1, self.pack)
    }

    /// How many bits each register of a group has in use.
    pub fn register_widths(&self, elem: Scalar) -> impl Iterator<Item = u32> {
        let sharing = self.per_register(elem);
        std::iter::repeat_n(sharing * elem.bits(), self.pack.div_ceil(sharing) as usize)
    }

    pub fn pack(&self, tile: Term<'a>) -> Vec<Term<'a>> {
        let (elem, sharing) = (tile.elem(), self.per_register(tile.elem()));
        let count = u64::from(self.pack.div_ceil(sharing));
        let Some(places) = self.places else {
            let register = if sharing == 1 { tile } else { Term::join(&vec![tile; sharing as usize]) };
            return vec![register; count as usize];
        };
        let (shape, word) = (places.ty().shape, integer_of(sharing * elem.bits()));
        let (register, shift) = self.position(places, elem, word);
        let shifted = tile.make(|builder| builder.reshape(tile.value, &shape)).fit(word) << shift;
        let own = (0..count).map(|index| shifted.unless(!register.equals(index), 0));
        own.map(|own| own.make(|builder| merge_places(builder, own.value))).collect()
    }

    /// Takes as many registers as elements of this type fill.
    pub fn unpack(&self, elem: Scalar, registers: &mut impl Iterator<Item = Term<'a>>) -> Term<'a> {
        let registers: Vec<_> = registers.take(self.register_widths(elem).count()).collect();
        let Some(places) = self.places else { return registers[0].fit(elem) };
        let (shape, word) = (places.ty().shape, integer_of(self.per_register(elem) * elem.bits()));
        let spread = |register: Term<'a>| {
            let register = register.fit(word);
            register.make(|builder| {
                let column = builder.reshape(register.value, &[shape[0], 1]);
                builder.broadcast(column, &shape)
            })
        };
        let (register, shift) = self.position(places, elem, word);
        let others = (1..).zip(&registers[1..]);
        let words =
            others.fold(spread(registers[0]), |words, (index, &own)| words.unless(register.equals(index), spread(own)));
        let elements = (words >> shift).fit(elem);
        elements.make(|builder| builder.reshape(elements.value, &self.tile.shape))
    }

    /// For each place, the number of its register, and its lowest bit there.
    fn position(&self, places: Term<'a>, elem: Scalar, word: Scalar) -> (Term<'a>, Term<'a>) {
        let sharing = u64::from(self.per_register(elem));
        (places / sharing, (places.binary(BinaryOp::URem, sharing) * u64::from(elem.bits())).fit(word))
    }
}

/// The bitwise or of each row.
fn merge_places(builder: &mut Builder, rows: Value) -> Value {
    let Type { elem, shape } = builder.func.ty(rows).clone();
    let region = builder.func.add_block();
    let [a, b] = [(); 2].map(|()| builder.func.add_block_param(region, Type::scalar(elem)));
    let merged = Builder::new(builder.func, region, builder.loc).binary(BinaryOp::Or, a, b);
    builder.func[region].yields.push(merged);
    let inst = builder.inst(Op::Reduce { axis: 1 }, &[rows], &[region], &[]);
    builder.func.add_result(inst, Type::tile(elem, &shape[..1]))
}
